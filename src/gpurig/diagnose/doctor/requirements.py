"""Versions that do not belong together: companions, NumPy, and the GPU libraries that a framework pins."""

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from gpurig.catalog.frameworks import torch_releases
from gpurig.catalog.known import known
from gpurig.catalog.projects import framework_of, parent_of, projects
from gpurig.diagnose.doctor.patient import Patient
from gpurig.diagnose.doctor.problem import Problem, Repair
from gpurig.diagnose.doctor.roles import JAX_PLUGIN, by_hand, may_change, owner_of
from gpurig.model.findings import Severity
from gpurig.model.specifiers import admits, applies, split
from gpurig.model.variants import device_of, local_variant, toolkit_of
from gpurig.model.versions import short


def undeclared_pins(framework: str, version: str) -> tuple[str, ...]:
    return known(framework, short(version, 3), local_variant(version) or "cpu", "pypi").constraints


def declared_pins(patient: Patient, name: str) -> list[str]:
    """Its requirements that hold here, without extras and markers."""
    python, arch = patient.environment and patient.environment.version, patient.machine.cpu.arch or "x86_64"
    parts = map(split, patient.installed[name].requirements())
    return [name + specifier for name, specifier, marker in parts if applies(marker, arch=arch, python=python)]


def check(patient: Patient) -> Iterator[Problem]:
    versions = {name: found.version for name, found in patient.installed.items()}
    pins = {name: declared_pins(patient, name) for name in versions if owner_of(name)}
    yield from mismatches(patient, versions, pins)


def mismatches(patient: Patient, versions: Mapping[str, str], declared: Mapping[str, list[str]]) -> Iterator[Problem]:
    """Forecasts, since people override pins on purpose. `declared` holds the pins that are known."""
    for holder, version in versions.items():
        framework = owner_of(holder)
        if framework is None:
            continue
        pins = [*declared.get(holder, ()), *(undeclared_pins(framework, version) if framework_of(holder) else ())]
        found = [problem for pin in pins if (problem := _broken(patient, holder, versions, pin, holder in declared))]
        if not any(problem.cause == "companion-mismatch" for problem in found):
            found += _unpaired(patient, holder, versions, pins)
        yield from (replace(problem, basis="forecast", framework=framework) for problem in found)


def _broken(patient: Patient, holder: str, versions: Mapping[str, str], pin: str, listed_all: bool) -> Problem | None:
    name, specifier, _ = split(pin)
    have, is_library = versions.get(name), name.startswith("nvidia-")
    if (have and admits(specifier, have)) or (have is None and not (is_library and listed_all)):
        return None
    summary = f"{holder} {versions[holder]} needs {pin}; {f'{have} is' if have else 'it is not'} installed."
    if owner_of(name):
        return _companion(patient, holder, summary)
    severity: Severity = "warning"
    if name == "numpy":
        cause = "numpy-abi-mismatch"
        if not any(admits(specifier, f"{short(have or '', 1)}.{minor}.9") for minor in range(30)):
            severity = "error"  # no NumPy of this major version would do
    elif is_library and not patient.installed[holder].is_from_conda:
        cause = (
            "library-not-found" if have is None else "cudnn-version-mismatch" if "cudnn" in name else "library-shadowed"
        )
    elif pin in undeclared_pins(owner_of(holder) or "", versions[holder]) or name == "protobuf":
        cause = "package-conflict"
    else:
        return None  # `pip check` lists the rest
    repair = Repair(pins=(pin,)) if may_change(patient, name) else Repair()
    return Problem(cause, severity, summary, fix=f"Run {by_hand(patient, pin, name)}.", repair=repair)


def _unpaired(patient: Patient, name: str, versions: Mapping[str, str], pins: list[str]) -> Iterator[Problem]:
    """What no pin says."""
    version, framework = versions[name], "jaxlib" if JAX_PLUGIN.fullmatch(name) else parent_of(name) or ""
    if (theirs := versions.get(framework)) is None:
        return
    pair = f"{name} {version} does not go with {framework} {theirs}"
    ours, other = local_variant(version), local_variant(theirs)
    paired = getattr(torch_releases().get(short(theirs, 3)), name, "").split()
    pinned = any(split(pin)[0] == framework and split(pin)[1] for pin in pins)
    if framework == "jaxlib":
        if short(version, 3) != short(theirs, 3):
            yield _companion(patient, name, f"{pair}.")
    elif paired and not pinned and short(version) not in map(short, paired):
        yield _companion(patient, name, f"{pair}, which takes {paired[0]}.")
    elif ours and other and _stack(ours) != _stack(other):
        yield _companion(patient, name, f"{pair}: they are built for different GPU stacks.")


def _stack(variant: str) -> tuple[str, str]:
    return device_of(variant), short(toolkit_of(variant) or "", 1)


def _companion(patient: Patient, name: str, summary: str) -> Problem:
    framework = owner_of(name) or ""
    companions = [each for each in projects().framework[framework].companions if each in {*patient.installed, name}]
    repair = Repair(companions=(name,)) if parent_of(name) else Repair(complete=(framework,))
    fix = f"Install them together: `gpurig install {' '.join((framework, *companions))}`."
    return Problem(
        "companion-mismatch", "error", summary, fix=fix, repair=repair if may_change(patient, name) else Repair()
    )
