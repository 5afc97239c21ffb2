"""HSA_OVERRIDE_GFX_VERSION: malformed, wrong for the GPU, or left over from an older build."""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from gpurig.catalog import rocm
from gpurig.diagnose.doctor.origins import set_in
from gpurig.diagnose.doctor.patient import Patient
from gpurig.diagnose.doctor.problem import Basis, Problem
from gpurig.diagnose.doctor.visibility import visible
from gpurig.fit.amd import runs_on
from gpurig.model.findings import Severity
from gpurig.model.machine import Gpu, Machine
from gpurig.probing.spelling import gfx_target

_NAME = "HSA_OVERRIDE_GFX_VERSION"


def _target(patient: Patient) -> str | None:
    found = re.fullmatch(r"\s*(\d{1,2})\.(\d{1,2})\.(\d{1,2})\s*", patient.variables.get(_NAME, ""))
    return gfx_target(*map(int, found.groups())) if found else None


def as_the_runtime_sees(patient: Patient) -> Machine:
    """The machine with only the visible cards, under the target that a sound override gives them."""
    if not patient.gpus:
        return patient.machine
    seen = [gpu for gpu in visible(patient) if not gpu.integrated] or patient.gpus
    target = _target(patient) if patient.vendor == "amd" else None
    posed = [
        replace(gpu, arch=target) if target and _judged(patient, gpu, target)[0] != "error" else gpu for gpu in seen
    ]
    others = [gpu for gpu in patient.machine.gpus or () if gpu.vendor != patient.vendor]
    return replace(patient.machine, gpus=(*posed, *others))


def check(patient: Patient) -> Iterator[Problem]:
    if patient.vendor != "amd" or _NAME not in patient.variables:
        return
    target, setting = _target(patient), f'{_NAME}="{patient.variables[_NAME]}"'
    origins, fix = set_in(patient, _NAME), f"Run `unset {_NAME}`, and remove it where it is set."
    if target is None:
        summary = f"{setting} is not three numbers such as 10.3.0, so ROCm does not start."
        yield Problem("bad-gfx-override", "error", summary, origins, fix, basis="forecast")
        return
    build, cards = patient.build_for("rocm"), [gpu for gpu in visible(patient) if gpu in patient.gpus]
    for gpu in (gpu for gpu in cards or visible(patient) if gpu.arch and gpu.arch != target):
        posing = f"{setting} runs {gpu.label} as {target}"
        severity, why = _judged(patient, gpu, target)
        if severity != "error" and build and _is_native(gpu, build.gfx) and _is_native(gpu, build.rocblas or build.gfx):
            summary = f"{posing}, although the build has kernels for the GPU itself."
            yield Problem("bad-gfx-override", "warning", summary, origins, fix)
        elif severity == "note":
            yield Problem("gfx-override", "note", f"{posing}: {why}.", origins, "Keep it while the build needs it.")
        else:
            basis: Basis = "fact" if severity == "error" else "forecast"
            yield Problem("bad-gfx-override", severity, f"{posing}: {why}.", origins, fix, basis=basis)


def _is_native(gpu: Gpu, targets: tuple[str, ...]) -> bool:
    return runs_on(targets, gpu.arch or "", gpu.features)


def _judged(patient: Patient, gpu: Gpu, target: str) -> tuple[Severity, str]:
    build = patient.build_for("rocm")
    version = build.rocm if build else None
    row = next((row for row in rocm.overrides(gpu.arch or "", version) if row.arch == target), None)
    if row is None:
        # Within one generation it may work; across two, the instructions differ.
        related = gpu.arch is None or gpu.arch[:-2] == target[:-2]
        return ("warning", "whether that works is unknown") if related else ("error", "that is another generation")
    if row.outcome == "works":
        return "note", row.summary or "users report that to work"
    return "error" if row.outcome == "fails" else "warning", row.summary
