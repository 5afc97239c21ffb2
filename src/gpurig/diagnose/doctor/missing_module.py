"""Why a kernel has no module for the GPU."""

from collections.abc import Iterator

from msgspec.structs import replace

from gpurig.diagnose.doctor import modules
from gpurig.diagnose.doctor.patient import Patient
from gpurig.diagnose.doctor.problem import Problem, Repair, as_root
from gpurig.host.files import Files
from gpurig.model.findings import Finding, errors
from gpurig.model.machine import Machine
from gpurig.probing.installed import bootable

_NOT_THE_DRIVERS_FAULT = ("compiler-unsupported", "disk-full", "build-out-of-memory")
# For a module that was never tried. One that will not compile gets the last good kernel instead.
_BUILD_IT = Repair(system=("driver-not-loaded",))


def why_missing(files: Files, machine: Machine, kernel: str, module: str) -> Problem | None:
    """None where no kernel has it and DKMS knows nothing of it: it was never installed."""
    good = [other for other in bootable(files) if modules.module_file(files, other, module)]
    if sources := modules.dkms_sources(files, module):
        problem = _not_built(files, machine, kernel, sources[-1])
    elif module == "amdgpu" and "ubuntu" in (machine.os.id, *machine.os.like):
        fix = f"Run `sudo apt-get install linux-modules-extra-{kernel}`."
        problem = Problem("driver-not-loaded", "error", "the package that holds it is not installed.", fix=fix)
    elif good:
        fix = "Install the driver's module package for this kernel, or its DKMS package."
        problem = Problem("driver-not-loaded", "error", "DKMS does not manage it.", fix=fix, repair=_BUILD_IT)
    else:
        return None
    return replace(
        problem,
        summary=f"Kernel {kernel} has no {module} module: {problem.summary}",
        evidence=(*problem.evidence, *(f"Kernel {other} has it." for other in good[-1:])),
        fix=problem.fix + "".join(f" Until then, boot kernel {other}." for other in good[-1:]),
    )


def _not_built(files: Files, machine: Machine, kernel: str, source: modules.DkmsSource) -> Problem:
    from gpurig.diagnose.logs import explain_text

    driver, rebuild = f"{source.name} {source.version}", f"`sudo dkms autoinstall -k {kernel}`"
    if not modules.has_headers(files, kernel):
        summary = f"DKMS cannot build {driver} without the kernel's headers."
        evidence, fix = (f"/lib/modules/{kernel}/build is missing.",), f"Install them, then run {rebuild}."
        return Problem("dkms-build-failed", "error", summary, evidence, fix, repair=_BUILD_IT)
    log = files.text(source.log) or ""
    if kernel not in log[:1000]:  # its first line names the kernel
        summary = f"DKMS has not built {driver} for it."
        return Problem("dkms-build-failed", "error", summary, fix=f"Run {rebuild}.", repair=_BUILD_IT)
    summary = f"{driver} did not compile for it."
    for said in errors(explain_text(log, machine))[:1]:
        found = replace(said, summary=f"{summary} {said.summary}", evidence=(*said.evidence, source.log))
        if said.cause in (*_NOT_THE_DRIVERS_FAULT, "kernel-unsupported"):
            return Problem.of(found) if said.cause in _NOT_THE_DRIVERS_FAULT else as_root(found)
    lines = [line[:300] for line in log.splitlines() if "error" in line.lower()][:3]
    fix = f"Most often the kernel is newer than the driver: install a newer driver. {source.log} has the details."
    return as_root(Finding("dkms-build-failed", "error", summary, tuple(lines), fix))


def check_next_kernel(patient: Patient) -> Iterator[Problem]:
    """An upgrade whose module was not built does no harm until the next boot."""
    files, machine, module = patient.files, patient.machine, modules.MODULE_OF[patient.vendor or ""]
    if files is None or not machine.owns_kernel or patient.gpus[0].driver != module:
        return
    *older, newest = bootable(files) or [""]
    if machine.os.kernel not in older or not modules.lacks_module(files, newest, module):
        return
    if files.glob(f"/usr/src/akmods/{module}*"):
        return  # akmods builds it while the new kernel boots
    if problem := why_missing(files, machine, newest, module):
        summary = f"The GPU will be gone once the newest kernel is booted. {problem.summary}"
        # The recipes can rebuild only a module that was added to a kernel, not a kernel's own.
        added = any(module in kernel.modules for kernel in machine.kernels or ())
        repair = replace(problem.repair, kernel=newest) if problem.repair and added else Repair()
        yield replace(problem, severity="warning", summary=summary, repair=repair)
