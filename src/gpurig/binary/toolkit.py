"""The CUDA, cuDNN, ROCm and torch releases that a package was built against, from its best evidence."""

import re
from collections.abc import Iterable, Sequence

from gpurig.binary.elf_file import Library
from gpurig.binary.metadata import Package, pinned
from gpurig.model.needs import Device
from gpurig.model.versions import number, short

_LINKS: dict[Device, re.Pattern[str]] = {
    "cuda": re.compile(r"lib(cuda|cudart|cublas|cudnn|cufft|curand|cusolver|cusparse|nvrtc|(c10|torch)_cuda)[-.]"),
    "rocm": re.compile(r"lib(amdhip64|hip_hcc|rocblas|hipblas|MIOpen|hsa-runtime64|(c10|torch)_hip)[-.]"),
}


def linked_device(sonames: Sequence[str]) -> Device | None:
    found = [device for device, pattern in _LINKS.items() if any(map(pattern.match, sonames))]
    return found[0] if len(found) == 1 else None


def cuda_version(package: Package, sonames: Sequence[str], mains: Sequence[Library]) -> str | None:
    """The major version alone where the minor one is not recorded."""
    if label := re.search(r"\+.*?cu(?:da)?([89]|[1-3]\d)\.?(\d)(?!\d)", package.version):
        return f"{label[1]}.{label[2]}"
    compiled = {library.code.cuda for library in mains}
    if len(compiled) > 1:
        return None  # one library for each toolkit, chosen at run time
    runtime = pinned(package, r"nvidia-cuda-runtime(?:-cu\d+)?|cuda-toolkit")
    linked = _only(sonames, r"libcudart(?:-\w+)?\.so\.(\d+(?:\.\d+)?)") or _only(sonames, r"libcublas\.so\.([\d.]+)")
    # All of CUDA 11 has the soname 11.0, and cuBLAS's is 10 for both 10.1 and 10.2.
    linked = "11" if linked == "11.0" else linked
    return next(iter(compiled), None) or (runtime and short(runtime)) or linked


def cudnn_version(package: Package, sonames: Sequence[str]) -> str | None:
    pin = pinned(package, r"nvidia-cudnn(?:-cu\d+)?")
    return short(pin, 3) if pin else _only(sonames, r"libcudnn(?:-\w+)?\.so\.(\d+)")


def rocm_version(package: Package, sonames: Sequence[str]) -> str | None:
    if label := re.search(r"\+.*?rocm(\d+\.\d+)", package.version):
        return label[1]
    pin = pinned(package, r"rocm|rocm-sdk-core")
    return short(pin) if pin else _only(sonames, r"libamdhip64(?:-\w+)?\.so\.(\d+)")


def torch_version(package: Package) -> str | None:
    """From a pin, or from a label such as +cu12torch2.5cxx11abiTRUE or +pt25cu124."""
    label = re.search(r"\+.*?(?:torch(\d)\.(\d+)|(?:pt|torch)(\d)(\d{1,2})(?!\d))", package.version)
    return pinned(package, "torch") or (".".join(filter(None, label.groups())) if label else None)


def highest(versions: Iterable[str], prefix: str) -> str | None:
    """The highest of the symbol versions that start with "GLIBC_", "GLIBCXX_" or "CXXABI_"."""
    named = ("GLIBC_2.36" if version == "GLIBC_ABI_DT_RELR" else version for version in versions)
    found = [match[1] for version in named if (match := re.fullmatch(rf"{prefix}(\d+(?:\.\d+)+)", version))]
    return max(found, key=number, default=None)


def _only(sonames: Sequence[str], pattern: str) -> str | None:
    found = {short(match[1]) for name in sonames if (match := re.match(pattern, name))}
    return found.pop() if len(found) == 1 else None
