"""Notes on what the doctor could not see or try."""

from collections.abc import Iterator

from gpurig.diagnose.doctor.patient import Patient
from gpurig.diagnose.doctor.problem import Problem
from gpurig.model.wording import listed


def unknowns(patient: Patient, *, gpu_answered: bool) -> Iterator[Problem]:
    if not patient.live:
        yield from _assumptions(patient)
    elif patient.machine.gpus is None and not gpu_answered:
        yield Problem("assumption", "note", "Whether this machine has a GPU cannot be seen from here.")
    if passed := [gpu.label for gpu in patient.machine.gpus or () if gpu.driver == "vfio-pci"]:
        yield Problem("no-gpu", "note", f"{passed[0]} is set aside for virtual machines (vfio-pci).")
    record = patient.environment.record() if patient.environment and patient.live else None
    if record and record.device != "cpu" and not patient.gpus and not gpu_answered:
        summary = "This environment was made for a GPU, and none is here, so only the CPU was tried."
        yield Problem("gpu-unverified", "note", summary, fix="Run `gpurig doctor` where the GPU is.")


def _assumptions(patient: Patient) -> Iterator[Problem]:
    machine, gpus = patient.machine, patient.gpus
    is_bound = bool(gpus) and gpus[0].driver not in (None, "nouveau")
    unknown = {
        "which GPUs it has": machine.gpus is None,
        "whether a driver is bound": bool(gpus) and not isinstance(gpus[0].driver, str | None) and not machine.nvidia,
        "the driver's version": patient.vendor == "nvidia" and not machine.nvidia_version and is_bound,
        "the kernel's version": patient.vendor == "amd" and not machine.os.kernel,
        "access to the GPU": bool(gpus) and machine.gpu_access is None,
        "its GPU variables": bool(gpus) and not patient.variables,
        "glibc": machine.os.glibc is None,
        "the CPU's instructions": machine.cpu.flags is None,
        "the framework's build": not patient.builds,
    }
    if facts := [fact for fact, is_unknown in unknown.items() if is_unknown]:
        fix = "`gpurig doctor --report` on that machine gathers them."
        yield Problem("assumption", "note", f"Unknown, and assumed to be sound: {listed(facts)}.", fix=fix)
