"""One-line facts: os-release, lsb_release, uname, ldd, nvcc, mokutil, and lines such as "OS: Ubuntu 22.04"."""

import re
from collections.abc import Iterator

from gpurig.catalog.os_names import os_named
from gpurig.model.machine import Cpu, Cuda, Machine, Os, Rocm
from gpurig.probing import os_release
from gpurig.probing.merge import View
from gpurig.probing.pastes.sightings import first

_RELEASE = r"(\d\.\d{1,2}\.\d[\w.+~-]*)"
_KERNELS = (
    rf"\bLinux \S+ {_RELEASE} #",  # uname -a
    rf"\bLinux version {_RELEASE}",  # /proc/version
    rf"^ *Kernel(?: [Vv]ersion)?: (?:Linux )?{_RELEASE}",
    rf"uname -[sr]+\n(?:Linux )?{_RELEASE}",
    rf"^(?:Linux )?(?=\S*(?:-generic|-amd64|\.(?:el|fc)\d\S*\.x86_64|-microsoft\S*|-arch\d\S*|-default)$){_RELEASE}$",
)
_DISTRIBUTIONS = (
    r"^ *Description:[ \t]+(.*)\n *Release:",
    r"^ *(?:[-*] )?(?:OS|Operating System|Distro|OS Platform and Distribution[^:\n]*)[ \t]*:[ \t]*(\S.*)",
    r"^([A-Z][\w ]{3,40} release \d[\d.]*(?: \(.*\))?)$",  # /etc/redhat-release
)


def read(text: str) -> Iterator[View]:
    for os in _distributions(text):
        yield View(Machine(os=os))
    if kernel := next(filter(None, (first(pattern, text) for pattern in _KERNELS)), None):
        arch = first(r"\bLinux \S+ \S+ #.* (x86_64|aarch64|ppc64le)\b", text)
        yield View(Machine(os=Os(kernel=kernel), cpu=Cpu(arch=arch), wsl="microsoft" in kernel.lower()))
    if "Windows Subsystem for Linux" in (first(r"^ *Hypervisor vendor:(.*)", text) or ""):
        yield View(Machine(wsl=True))
    if glibc := first(r"^ *(?:ldd \([^\n]*\) |glibc |GNU C Library .* version )(2\.\d+)\.?$", text):
        yield View(Machine(os=Os(glibc=glibc, libc="glibc")))
    elif first(r"^(musl libc) \(", text):
        yield View(Machine(os=Os(libc="musl")))
    if cuda := first(r"Cuda compilation tools, release (\d+\.\d+)", text):
        yield View(Machine(cuda=Cuda(version=cuda)))
    if rocm := first(r"(?:ROCm [Vv]ersion: +|/\.info/version\S*\n)(\d\d?\.\d\d?\.\d\d?)(?![\d.])", text):
        yield View(Machine(rocm=Rocm(version=rocm)))
    if state := first(r"^ *SecureBoot (enabled|disabled)$", text):
        yield View(Machine(secure_boot=state == "enabled"))


def _distributions(text: str) -> Iterator[Os]:
    fields = os_release.assignments(text)
    if "ID" in fields and not {"NAME", "PRETTY_NAME", "VERSION_ID", "ID_LIKE"}.isdisjoint(fields):
        yield os_release.parse(text)
    distributor = first(r"^ *Distributor ID:[ \t]+(.*)", text) or fields.get("DISTRIB_ID", "")
    release = first(r"^ *Release:[ \t]+(.*)", text) or fields.get("DISTRIB_RELEASE", "")
    names = (
        fields.get("PRETTY_NAME", ""),
        f"{fields.get('NAME', '')} {fields.get('VERSION_ID') or fields.get('VERSION', '')}",
        *(name for pattern in _DISTRIBUTIONS for name in re.findall(pattern, text, re.MULTILINE)[:20]),
        f"{distributor} {release}",
    )
    yield from filter(None, map(os_named, names))
