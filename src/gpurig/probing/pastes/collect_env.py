"""PyTorch's collect_env. The CPU, the distribution and NVIDIA's GPUs are other tools' lines, with their own readers.

Its CUDA and ROCm "used to build PyTorch" and its HIP runtime are the wheel's, and so no facts about the machine.
"""

import re
from collections.abc import Iterator

from gpurig.catalog.gpu_names import vendor_named
from gpurig.model.machine import Cpu, Cuda, Gpu, Machine, Os
from gpurig.model.versions import number
from gpurig.probing.merge import Sighting, View
from gpurig.probing.pastes.sightings import GFX, amd_sighting, first, product


def read(text: str) -> Iterator[View]:
    platform = re.search(r"Python platform *: Linux-(\d\S*?)-(x86_64|aarch64|ppc64le)(?:-\S*)?-with", text)
    if platform:
        wsl = "microsoft" in platform[1].lower()
        yield View(Machine(os=Os(kernel=platform[1]), cpu=Cpu(arch=platform[2]), wsl=wsl))
    if glibc := _glibc(text):
        yield View(Machine(os=Os(glibc=glibc, libc="glibc")))
    cudnn = set(re.findall(r"(?m)^ */\S+/libcudnn\.so\.(\d+\.\d+\.\d+)$", text))
    cuda = Cuda(
        version=first(r"CUDA runtime version *: (\d+\.\d+)", text), cudnn=cudnn.pop() if len(cudnn) == 1 else None
    )
    if cuda != Cuda():
        yield View(Machine(cuda=cuda))
    for name in dict.fromkeys(re.findall(r"GPU models and configuration *: *(?!GPU \d)(\S.{0,100})", text)):
        if sighting := _only_gpu(name, text):
            yield View(gpus=(sighting,))
    if "PyTorch version" in text:
        yield View()


def _glibc(text: str) -> str | None:
    """Before 3.8, Python reports the oldest glibc that it runs on, not the one that is installed."""
    python = first(r"Python version *: (\d+\.\d+)", text)
    return None if python and number(python) < (3, 8) else first(r"Libc version *: glibc-(\d+\.\d+)", text)


def _only_gpu(line: str, text: str) -> Sighting | None:
    """On ROCm it shows the first GPU alone."""
    name = re.sub(r"NoGCNArchNameOnOldPyTorch.*| ?\(gfx.*| Nvidia driver.*", "", line)
    target = first(f"({GFX})", line)
    if vendor_named(name) == "nvidia":
        return Sighting(Gpu(vendor="nvidia", name=product(name)))
    if re.match(r"Could not collect|No CUDA|None|N/A", name):
        return None
    if (
        target
        or vendor_named(name) == "amd"
        or re.search(r"(?:HIP runtime version|ROCM used to build PyTorch) *: \d", text)
    ):
        return amd_sighting(name, target, text, Gpu())
    return None
