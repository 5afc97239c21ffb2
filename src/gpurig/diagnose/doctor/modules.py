"""The GPU's kernel module on disk: for which kernels it exists, and what DKMS has for it."""

import re
from typing import NamedTuple

from gpurig.host.files import Files
from gpurig.model.versions import number

MODULE_OF = {"nvidia": "nvidia", "amd": "amdgpu"}
# Debian names NVIDIA's module after its package.
_FILE = {"nvidia": r"nvidia(?:-current|-open|-tesla|-legacy|-\d+(?:xx)?)*", "amdgpu": "amdgpu"}
_DKMS = {"nvidia": rf"{_FILE['nvidia']}(?:-srv|-server)?", "amdgpu": "amdgpu|rock"}


class DkmsSource(NamedTuple):
    name: str
    version: str

    @property
    def log(self) -> str:
        """DKMS leaves it here only after a failure."""
        return f"/var/lib/dkms/{self.name}/{self.version}/build/make.log"


def module_index(files: Files, kernel: str) -> str | None:
    """The kernel's modules.dep, by which modprobe finds a module. None where it cannot be read."""
    return files.text(f"/lib/modules/{kernel}/modules.dep", 16 << 20) or None


def module_file(files: Files, kernel: str, module: str) -> str | None:
    lines = (line for line in (module_index(files, kernel) or "").splitlines() if module in line)
    named = (re.match(rf"(?:\S*/)?{_FILE[module]}\.ko(?:\.\w+)?(?=:)", line) for line in lines)
    paths = (found[0] if found[0][0] == "/" else f"/lib/modules/{kernel}/{found[0]}" for found in named if found)
    return next((path for path in paths if files.exists(path)), None)


def lacks_module(files: Files, kernel: str, module: str) -> bool:
    """Only where that is certain."""
    built_in = f"/{module}.ko" in (files.text(f"/lib/modules/{kernel}/modules.builtin") or "")
    return bool(module_index(files, kernel)) and not built_in and not module_file(files, kernel, module)


def dkms_sources(files: Files, module: str) -> list[DkmsSource]:
    """Oldest first."""
    found = [DkmsSource(*path.split("/")[-3:-1]) for path in files.glob("/var/lib/dkms/*/*/source")]
    own = [source for source in found if re.fullmatch(_DKMS[module], source.name)]
    return sorted(own, key=lambda source: number(source.version))


def has_headers(files: Files, kernel: str) -> bool:
    return files.exists(f"/lib/modules/{kernel}/build/Makefile") is not False


def blocked_by(files: Files, module: str) -> list[str]:
    """The settings that keep the module from loading, each as `file: line`.

    A plain `blacklist` only stops udev. NVIDIA's module is also loaded by name on demand, so it is not proof there.
    """
    rule = rf"(?m)^[ \t]*(blacklist\s+{module}|install\s+{module}\s+\S*/(?:false|true)|alias\s+{module}\s+off)[ \t]*$"
    settings: dict[str, str] = {}
    for folder in ("/etc", "/run", "/usr/lib", "/lib"):  # a file hides a later one of its name
        for path in files.glob(f"{folder}/modprobe.d/*.conf"):
            settings.setdefault(path.rpartition("/")[2], path)
    found = [f"{path}: {line}" for path in settings.values() for line in re.findall(rule, files.text(path) or "")]
    option = rf"(?:modprobe\.|module_|rd\.driver\.)blacklist=(?:\S*,)?{module}(?:,\S*)?"
    option += r"|nomodeset|amdgpu\.modeset=0" if module == "amdgpu" else ""
    words = (files.text("/proc/cmdline") or "").split()
    return found + [f"the kernel's command line: {word}" for word in words if re.fullmatch(option, word)]
