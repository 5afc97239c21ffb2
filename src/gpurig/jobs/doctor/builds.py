"""The installed builds against the machine, by `check`'s reading and the one judge."""

from collections.abc import Iterator

from msgspec.structs import replace

from gpurig.binary.folder import read_installed
from gpurig.catalog.projects import framework_of, parent_of
from gpurig.diagnose.doctor.overrides import as_the_runtime_sees
from gpurig.diagnose.doctor.patient import Patient
from gpurig.diagnose.doctor.problem import Problem, Repair
from gpurig.diagnose.doctor.roles import JAX_PLUGIN, may_change, owner_of
from gpurig.fit.driver import driver_findings
from gpurig.jobs.check.environment import check_distributions, installed_torch
from gpurig.jobs.check.judge import Setting
from gpurig.model.errors import InputError
from gpurig.model.findings import Finding
from gpurig.model.needs import Needs

# Another build mends these.
BUILD_FAULTS = (
    "glibc-too-old", "libstdcxx-too-old", "executable-stack", "cpu-lacks-instructions", "no-matching-wheel",
    "cpu-only-build", "wrong-vendor-build", "gpu-arch-not-in-build", "driver-too-old", "known-broken-build",
)  # fmt: skip
_OF_OTHERS = ("glibc-too-old", "companion-mismatch", "gpu-arch-not-in-build")


def frameworks(patient: Patient) -> dict[str, Needs]:
    """What each framework is built for. JAX's GPU code is in its plug-in."""
    found: dict[str, Needs] = {}
    for name, distribution in patient.installed.items():
        if framework := "jax" if JAX_PLUGIN.fullmatch(name) and "jax" in patient.installed else framework_of(name):
            try:
                needs = read_installed(distribution.info).needs
            except InputError:
                needs = Needs()  # `check` reports it
            if framework not in found or _gpu_code(needs) > _gpu_code(found[framework]):
                found[framework] = needs
    return found


def _gpu_code(needs: Needs) -> tuple[bool, int, bool]:
    return needs.device in ("cuda", "rocm"), len(needs.sm + needs.gfx), needs.cpu_arch is not None


def wants_the_cpu(patient: Patient) -> bool:
    """By gpurig's record, or because nothing but an integrated GPU is there and no build is for it."""
    record = patient.environment.record() if patient.environment else None
    for_gpus = any(needs.device == "rocm" or patient.vendor == "nvidia" for needs in patient.builds.values())
    only_integrated = bool(patient.gpus) and all(gpu.integrated for gpu in patient.gpus)
    return record.device == "cpu" if record else only_integrated and not for_gpus


def check(patient: Patient) -> Iterator[Problem]:
    assert patient.environment
    environment = patient.environment
    machine = replace(patient.machine, gpus=()) if wants_the_cpu(patient) else as_the_runtime_sees(patient)
    setting = Setting(machine, environment.version, installed_torch(environment))
    told = {finding.summary for gpu in machine.gpus or () for finding in driver_findings(machine, gpu)}
    for checked in check_distributions(environment, setting, lambda text: None):
        name = checked.target.partition(" ")[0]
        if framework_of(name) in patient.builds and checked.needs.gfx:
            patient.builds[framework_of(name) or ""] = checked.needs  # with the kernels of its device packages
        for finding in checked.findings:
            if finding.summary not in told and (problem := _weighed(patient, name, finding)):
                yield replace(problem, summary=f"{checked.target}: {problem.summary}")
    jax = patient.builds.get("jax")
    if jax and jax.device == "cpu" and patient.gpus and not wants_the_cpu(patient):
        summary = f"jax has no GPU plug-in, so it will not use {patient.gpus[0].label}."
        yield with_another_build(patient, Finding("cpu-only-build", "error", summary), "jax")


def _weighed(patient: Patient, name: str, finding: Finding) -> Problem | None:
    framework, cause = owner_of(name), finding.cause
    if finding.severity == "note" or cause == "python-abi-mismatch":  # the look at the installs has that
        return None
    if framework and not parent_of(name):
        finding = replace(finding, severity="error") if cause == "cpu-only-build" else finding
        return with_another_build(patient, finding, framework)
    if finding.severity != "error":
        return None
    if framework and cause == "companion-mismatch":
        repair = Repair(companions=(name,)) if may_change(patient, name) else Repair()
        return Problem.of(finding, "forecast", framework, repair)
    if name == "numpy" and cause in BUILD_FAULTS:
        return Problem.of(replace(finding, fix="Install an older NumPy."), "forecast", next(iter(patient.builds)))
    # The computation does not reach other packages, and they may never load the library in question.
    if framework is None and cause in _OF_OTHERS and not name.startswith(("nvidia-", "cuda-", "triton")):
        return Problem.of(replace(finding, severity="warning", fix=f"Get another build of {name}."))
    return None


def with_another_build(patient: Patient, finding: Finding, framework: str) -> Problem:
    environment = patient.environment
    own = [found for name, found in patient.installed.items() if framework_of(name) == framework]
    mendable = environment and finding.cause in BUILD_FAULTS and all(map(environment.owns, own))
    if finding.cause in BUILD_FAULTS:
        finding = replace(finding, fix=f"`gpurig install {framework}` chooses a build that runs here.")
    return Problem.of(finding, "forecast", framework, Repair(replace=(framework,)) if mendable else None)
