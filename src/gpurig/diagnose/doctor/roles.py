"""What part a distribution plays for a framework."""

import re

from gpurig.catalog.projects import framework_of, parent_of
from gpurig.diagnose.doctor.patient import Patient

JAX_PLUGIN = re.compile(r"jax-(?:cuda|rocm)\d+-(?:plugin|pjrt)")


def owner_of(name: str) -> str | None:
    """The framework that it is, or is a companion or plug-in of."""
    return framework_of(name) or parent_of(name) or ("jax" if JAX_PLUGIN.fullmatch(name) else None)


def may_change(patient: Patient, name: str) -> bool:
    """Whether gpurig may put a wheel in its place: conda's packages and those outside the environment are not its."""
    environment, found = patient.environment, patient.installed.get(name)
    if environment is None or environment.kind is None:
        return False
    return found is None or (environment.owns(found) and not found.is_from_conda)


def by_hand(patient: Patient, requirement: str, name: str) -> str:
    found = patient.installed.get(name)
    in_conda = found and found.is_from_conda and patient.environment and patient.environment.kind == "conda"
    return f"`{'conda' if in_conda else 'pip'} install '{requirement}'`"
