"""GPU packages that are half installed, or that come from two sources."""

import re
from collections.abc import Iterator

from gpurig.diagnose.doctor import modules
from gpurig.diagnose.doctor.patient import Patient
from gpurig.diagnose.doctor.problem import Problem
from gpurig.host.files import Files
from gpurig.model.wording import listed

_GPU_PACKAGE = re.compile(r"\nPackage: ((?:lib)?(?:nvidia|cuda|amdgpu|rocm|rock)[^\n]*)\n((?:[^\n]+\n)+)")
_UNFINISHED = "half-installed|half-configured|unpacked"
_LIBCUDA = r"libcuda1|libnvidia-compute(?:-\d+(?:-server)?)?"
_NVIDIA_MODULE = r"nvidia-(?:dkms|kernel)(?:-\d+|-server|-open|-dkms|-source)*"


def check(patient: Patient) -> Iterator[Problem]:
    """Warnings: each may be why the driver fails, and none proves that it does."""
    files, machine, names = patient.files, patient.machine, set(patient.machine.gpu_packages or ())
    if not machine.owns_kernel:
        return
    if unfinished := list(_unfinished(files)) if files else []:
        fix = "Run `sudo dpkg --configure -a 2>&1 | gpurig explain`."
        yield _conflict("An install of GPU packages did not finish.", unfinished[:6], fix)
    drivers = sorted(name for name in names if re.fullmatch(f"{_LIBCUDA}|{_NVIDIA_MODULE}", name))
    if drivers and machine.nvidia_runfile:
        fix = "Run `sudo nvidia-uninstall`, then reinstall the packages."
        yield _conflict("NVIDIA's driver was installed both by its .run file and from packages.", drivers, fix)
    sources = modules.dkms_sources(files, modules.MODULE_OF[patient.vendor or ""]) if files else []
    if len({source.version for source in sources}) > 1:
        summary = f"DKMS holds the driver in versions {listed(source.version for source in sources)}."
        fix = f"Remove the one that you do not use, as in `sudo dkms remove {'/'.join(sources[0])} --all`."
        yield _conflict(summary, [], fix)
    if "rock-dkms" in names and (pro := sorted(names & {"amdgpu-dkms", "amdgpu-pro"})):
        fix = "Keep one: `amdgpu-pro-uninstall` removes the other. Never force the overwrite."
        yield _conflict(f"ROCm's rock-dkms and {pro[0]} both bring the amdgpu module.", [], fix)


def _conflict(summary: str, evidence: list[str], fix: str) -> Problem:
    return Problem("package-conflict", "warning", summary, tuple(evidence), fix)


def _unfinished(files: Files) -> Iterator[str]:
    for name, stanza in _GPU_PACKAGE.findall(f"\n{files.text('/var/lib/dpkg/status', 64 << 20) or ''}\n"):
        yield from (f"{name} is {state}" for state in re.findall(rf"(?m)^Status: .* ({_UNFINISHED})$", stanza))
