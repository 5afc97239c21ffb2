"""GPU packages that are half installed, or that come from two sources."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from gpurig.diagnose.doctor import modules
from gpurig.diagnose.doctor.patient import Patient
from gpurig.diagnose.doctor.problem import Problem
from gpurig.host.files import Files
from gpurig.model.wording import listed

_GPU_PACKAGE = re.compile(r"\nPackage: ((?:lib)?(?:nvidia|cuda|amdgpu|rocm|rock)[^\n]*)\n((?:[^\n]+\n)+)")
_UNFINISHED = ("half-installed", "half-configured", "unpacked")
_LIBCUDA = r"libcuda1|libnvidia-compute(?:-\d+(?:-server)?)?"
_NVIDIA_MODULE = r"nvidia-(?:dkms|kernel)(?:-\d+|-server|-open|-dkms|-source)*"


class _Package(NamedTuple):
    name: str
    state: str


def check(patient: Patient) -> Iterator[Problem]:
    """Warnings: each may be why the driver fails, and none proves that it does."""
    files = patient.files
    if files is None or not patient.machine.owns_kernel:
        return
    packages = list(_dpkg(files))
    if unfinished := [f"{each.name} is {each.state}" for each in packages if each.state in _UNFINISHED]:
        fix = "Run `sudo dpkg --configure -a 2>&1 | gpurig explain`."
        yield _conflict("An install of GPU packages did not finish.", unfinished[:6], fix)
    present = [each for each in packages if each.state == "installed"]
    drivers = [each for each in present if re.fullmatch(f"{_LIBCUDA}|{_NVIDIA_MODULE}", each.name)]
    if drivers and files.exists("/usr/bin/nvidia-uninstall") and files.exists("/var/lib/nvidia/log"):
        fix = "Run `sudo nvidia-uninstall`, then reinstall the packages."
        yield _conflict(
            "NVIDIA's driver was installed both by its .run file and from packages.", [drivers[0].name], fix
        )
    sources = modules.dkms_sources(files, modules.MODULE_OF[patient.vendor or ""])
    if len({source.version for source in sources}) > 1:
        summary = f"DKMS holds the driver in versions {listed(source.version for source in sources)}."
        fix = f"Remove the one that you do not use, as in `sudo dkms remove {'/'.join(sources[0])} --all`."
        yield _conflict(summary, [], fix)
    names = {each.name for each in present}
    if "rock-dkms" in names and (pro := sorted(names & {"amdgpu-dkms", "amdgpu-pro"})):
        fix = "Keep one: `amdgpu-pro-uninstall` removes the other. Never force the overwrite."
        yield _conflict(f"ROCm's rock-dkms and {pro[0]} both bring the amdgpu module.", [], fix)


def _conflict(summary: str, evidence: list[str], fix: str) -> Problem:
    return Problem("package-conflict", "warning", summary, tuple(evidence), fix)


def _dpkg(files: Files) -> Iterator[_Package]:
    for name, stanza in _GPU_PACKAGE.findall(f"\n{files.text('/var/lib/dpkg/status', 64 << 20) or ''}\n"):
        yield from (_Package(name, state) for state in re.findall(r"(?m)^Status: .* (\S+)$", stanza))
