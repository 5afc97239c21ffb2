"""Like TensorFlow's, it asks on the terminal for whatever the environment does not say."""

import os
import subprocess
from pathlib import Path

QUESTIONS = "PYTHON_BIN_PATH TF_NEED_CUDA TF_NEED_ROCM TF_NEED_CLANG CC_OPT_FLAGS TF_SET_ANDROID_WORKSPACE"

answers = {name: os.environ.get(name) or input(f"{name}? ") for name in QUESTIONS.split()}
subprocess.run(["bazel", "--version"], check=True)
lines = [f"build:opt --copt={answers['CC_OPT_FLAGS']}", f"build --action_env=GATE={os.environ.get('GATE', '')}"]
Path(".tf_configure.bazelrc").write_text("\n".join(lines) + "\n")
