"""Why a kernel has no module for the GPU."""

from collections.abc import Iterator

from msgspec.structs import replace

from gpurig.diagnose.doctor import modules
from gpurig.diagnose.doctor.patient import Patient
from gpurig.diagnose.doctor.problem import Problem
from gpurig.host.files import Files
from gpurig.model.findings import Finding, errors
from gpurig.model.machine import Machine

_BUILD_FAULTS = ("kernel-unsupported", "compiler-unsupported", "disk-full", "build-out-of-memory", "dkms-build-failed")


def why_missing(files: Files, machine: Machine, kernel: str, module: str) -> Finding | None:
    """None where no kernel has it and DKMS knows nothing of it: it was never installed."""
    good = [other for other in modules.bootable_kernels(files) if modules.module_file(files, other, module)]
    evidence = [f"Kernel {good[-1]} has it."] if good else []
    meanwhile = f" Until then, boot kernel {good[-1]}." if good else ""
    summary = f"Kernel {kernel} has no {module} module"
    if sources := modules.dkms_sources(files, module):
        failure = _not_built(files, machine, kernel, sources[-1])
        return replace(
            failure,
            summary=f"{summary}: {failure.summary}",
            evidence=(*failure.evidence, *evidence),
            fix=failure.fix + meanwhile,
        )
    if module == "amdgpu" and "ubuntu" in (machine.os.id, *machine.os.like):
        fix = f"Run `sudo apt-get install linux-modules-extra-{kernel}`, which holds it, and reboot.{meanwhile}"
        return Finding("driver-not-loaded", "error", f"{summary}.", tuple(evidence), fix)
    if good:
        fix = f"Install the driver's module package for this kernel, or its DKMS package.{meanwhile}"
        return Finding("driver-not-loaded", "error", f"{summary}, and DKMS does not manage it.", tuple(evidence), fix)
    return None


def _not_built(files: Files, machine: Machine, kernel: str, source: modules.DkmsSource) -> Finding:
    from gpurig.diagnose.logs import explain_text

    driver, rebuild = f"{source.name} {source.version}", f"`sudo dkms autoinstall -k {kernel}`"
    if not modules.has_headers(files, kernel):
        summary = f"DKMS cannot build {driver} without the kernel's headers."
        evidence = (f"/lib/modules/{kernel}/build is missing.",)
        return Finding("dkms-build-failed", "error", summary, evidence, f"Install them, then run {rebuild}.")
    log = files.text(source.log) or ""
    if kernel not in log[:1000]:  # its first line names the kernel
        return Finding("dkms-build-failed", "error", f"DKMS has not built {driver} for it.", fix=f"Run {rebuild}.")
    summary = f"{driver} did not compile for it."
    said = [found for found in errors(explain_text(log, machine)) if found.cause in _BUILD_FAULTS]
    if said and said[0].cause != "dkms-build-failed":
        return replace(said[0], summary=f"{summary} {said[0].summary}", evidence=(*said[0].evidence, source.log))
    lines = [line[:300] for line in log.splitlines() if "error" in line.lower()][:3]
    fix = f"Most often the kernel is newer than the driver: install a newer driver. {source.log} has the details."
    return Finding("dkms-build-failed", "error", summary, tuple(lines), fix)


def check_next_kernel(patient: Patient) -> Iterator[Problem]:
    """An upgrade whose module was not built does no harm until the next boot."""
    files, running, module = patient.files, patient.machine.os.kernel, modules.MODULE_OF[patient.vendor or ""]
    if files is None or not patient.machine.owns_kernel or patient.gpus[0].driver != module:
        return
    kernels = modules.bootable_kernels(files)
    if running not in kernels[:-1] or not modules.lacks_module(files, kernels[-1], module):
        return
    if files.glob(f"/usr/src/akmods/{module}*"):
        return  # akmods builds it while the new kernel boots
    if finding := why_missing(files, patient.machine, kernels[-1], module):
        summary = f"The GPU will be gone once the newest kernel is booted. {finding.summary}"
        yield Problem.of(replace(finding, severity="warning", summary=summary))
