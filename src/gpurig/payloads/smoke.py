"""One matrix product per framework. `gpurig verify` does much more."""

import importlib
import sys

if __name__ == "__main__":
    device = sys.argv[1]
    for name in sys.argv[2:]:
        module = importlib.import_module(name)
        if name == "torch":
            ones = module.ones(64, 64, device="cuda" if device == "gpu" else "cpu")
            total = (ones @ ones).sum()
        elif name == "jax":
            ones = module.device_put(importlib.import_module("numpy").ones((64, 64)), module.devices(device)[0])
            total = (ones @ ones).sum()
        else:
            with module.Graph().as_default(), module.device("/" + device + ":0"):
                ones = module.ones([64, 64])
                session = getattr(module.compat, "v1", module).Session()
                total = session.run(module.reduce_sum(module.matmul(ones, ones)))
        if float(total) != 64**3:
            sys.exit(name + " computes wrong numbers on the " + device)
        print(name, module.__version__, "works on the", device)
