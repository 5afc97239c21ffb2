from pathlib import Path

import torch

torch.ops.load_library(Path(__file__).with_name("_ops.so"))
double = torch.ops.doubler.twice
