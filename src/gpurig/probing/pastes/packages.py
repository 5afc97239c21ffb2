"""Lists of installed packages (apt, dpkg, rpm, dnf, zypper, pacman) and of kernel modules (dkms status)."""

import re
from collections.abc import Iterator

from gpurig.model.machine import Cuda, Machine, NvidiaDriver, Os, Rocm
from gpurig.model.versions import number, short
from gpurig.probing.merge import View
from gpurig.probing.pastes.sightings import first

Packages = list[tuple[str, str]]  # name and version

_NAME, _VERSION = r"([a-z][\w.+-]{1,80}?)", r"(?:\d+:)?(\d[\w.+~-]{0,80})"
_ARCH = r"(?:x86_64|aarch64|noarch|i686)"
_LISTS = (
    # apt translates its remarks, but not "now", the suite of whatever dpkg has a record of.
    rf"{_NAME}/(?:\S*,)?now(?:,\S*)? {_VERSION} \w+(?! \[.*(?i:r[eé]sid|[ck]onfig|残|настро|설정))(?: .*)?",
    rf"{_NAME}/(?!\S*\bnow\b)\S+ \S+ \w+ \[[^\d\n]*{_VERSION}[^\d\n]*\]",  # "[upgradable from: VERSION]"
    rf"[ih]i +{_NAME}(?::\w+)? +{_VERSION}(?: .*)?",
    rf"{_NAME}-(\d[\w.+~]*-[\w.+~]+)\.{_ARCH}",
    rf"{_NAME}\.{_ARCH} +{_VERSION} +@.*",
    rf"i\+? *\| {_NAME} *\| \w+ *\| {_VERSION} .*",
    r"(?:local/)?((?:rocm|nvidia|cuda|cudnn|glibc|hip)[a-z-]*) (\d[\w.+]*-\d+)",
    rf"Package: {_NAME}\n(?:Status: install ok installed\n(?:.*\n){{0,8}}?Version: {_VERSION})",
    rf"Package: {_NAME}\nVersion: {_VERSION}(?:\n(?!Package).*){{0,14}}?\nAPT-Manual-Installed: .*",
)
_DKMS = re.compile(r"(?m)^ *([\w-]+)(?:/|, )(\d[^\s,:]*)(?:, [^\s,]+, \w+)?: (installed|built|added)")
_ROCM_SETS = r"rocm(?:-(?:core|dev|libs|dkms|utils|(?:hip|ml|opencl)-(?:runtime|libraries|sdk)))?"


def read(text: str) -> Iterator[View]:
    packages: Packages = [found for pattern in _LISTS for found in re.findall(rf"(?m)^ *{pattern}$", text)]
    modules = _DKMS.findall(text)
    if not packages and not modules:
        return
    yield View()
    if rocm := _rocm(packages):
        yield View(Machine(rocm=rocm))
    if (cuda := _cuda(packages)) != Cuda():
        yield View(Machine(cuda=cuda))
    if driver := _driver(packages, [(name, version) for name, version, state in modules if state == "installed"]):
        yield View(Machine(nvidia=driver))
    if glibc := _newest(packages, r"libc6|glibc"):
        yield View(Machine(os=Os(glibc=short(glibc), libc="glibc")))


def _versions(packages: Packages, names: str) -> list[str]:
    return [version for name, version in packages if re.fullmatch(names, name)]


def _newest(packages: Packages, names: str) -> str | None:
    return max(_versions(packages, names), key=number, default=None)


def _rocm(packages: Packages) -> Rocm | None:
    """Side-by-side releases carry their number in their names; the one without is the default."""
    default = _versions(packages, "rocm-core") or _versions(packages, _ROCM_SETS)
    beside = _versions(packages, rf"{_ROCM_SETS}\d[\d.]*|amdrocm[\w.-]*")
    releases = [short(version, 3) for group in (default, beside) for version in sorted(group, key=number, reverse=True)]
    # Each library of the legacy line has the release in its own version: 4.2.1.60202-116 is from 6.2.2.
    codes = (first(r"\.([3-7]0\d0\d)-", version) for version in _versions(packages, r"(?:roc|hip|hsa|miopen|rccl).*"))
    releases = releases or sorted({f"{code[0]}.{code[2]}.{code[4]}" for code in codes if code}, reverse=True)
    version, *others = dict.fromkeys(releases) or [None]
    return Rocm(version=version, others=tuple(filter(None, others))) if version else None


def _cuda(packages: Packages) -> Cuda:
    parts = r"cuda(?:-(?:toolkit|nvcc|cudart|compiler|runtime|libraries))?"
    named = (re.fullmatch(rf"{parts}-(\d+)-(\d+)", name) for name, _ in packages)
    toolkits = [f"{found[1]}.{found[2]}" for found in named if found] or _versions(packages, "cuda|nvidia-cuda-toolkit")
    cudnn, nccl = _newest(packages, r"cudnn|libcudnn\d*(?:-cuda-\d+)?"), _newest(packages, r"nccl|libnccl2?")
    return Cuda(
        version=short(max(toolkits, key=number)) if toolkits else None,
        cudnn=cudnn and short(cudnn, 3),
        nccl=nccl and short(nccl, 3),
    )


def _driver(packages: Packages, modules: Packages) -> NvidiaDriver | None:
    """An installed driver may not be the loaded one, so this reader comes last; of several, none is picked."""
    names = r"(?:a?kmod-)?nvidia(?:-(?:driver|dkms|kernel|current|srv|server|latest|open|\d{3}))*"
    for listed in (modules, packages):
        found = [
            (name, first(r"^(\d{3}\.\d+(?:\.\d+)?)", version)) for name, version in listed if re.fullmatch(names, name)
        ]
        if len(versions := {version for _, version in found if version}) == 1:
            return NvidiaDriver(
                version=versions.pop(), module="open" if any("open" in name for name, _ in found) else None
            )
    return None
