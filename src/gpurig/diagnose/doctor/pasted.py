"""What a bug report says beyond its machine: errors, package versions and variables."""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from gpurig.catalog.files import releases
from gpurig.catalog.frameworks import torch_releases
from gpurig.catalog.known import known
from gpurig.diagnose.doctor.overrides import as_the_runtime_sees
from gpurig.diagnose.doctor.patient import Patient
from gpurig.diagnose.doctor.problem import Problem
from gpurig.diagnose.doctor.requirements import mismatches
from gpurig.fit import fit
from gpurig.model.findings import Finding, errors
from gpurig.model.machine import Machine
from gpurig.model.needs import Needs
from gpurig.model.variants import local_variant
from gpurig.model.versions import short

_NAMES = r"torch|torchvision|torchaudio|numpy|jax|jaxlib|tensorflow(?:-cpu|-gpu|-rocm)?|jax[-_](?:cuda|rocm)\d+[-_]\w+"
# collect_env's and `pip list`'s lines. A bare `name==version` may be a wish, not a fact.
_INSTALLED = re.compile(rf"(?m)^\s*(?:\[pip3?\] ({_NAMES})==|({_NAMES})  +)(\d+\.\d[\w.+]*)\s*$")
# As `env` prints them. An `export` or a command's prefix may be only one of the things that were tried.
_VARIABLE = re.compile(r"(?m)^\s*((?:CUDA|HIP|ROCR)_VISIBLE_DEVICES|HSA_OVERRIDE_GFX_VERSION)=([\w.,-]*)\s*$")


def _unanimous(pairs: list[tuple[str, str]]) -> dict[str, str]:
    """A post that shows two values tells of two attempts, and which one holds is unknown."""
    return {name: value for name, value in pairs if all(other == value for same, other in pairs if same == name)}


def versions_in(text: str) -> dict[str, str]:
    pairs = [((pip or plain).replace("_", "-"), version) for pip, plain, version in _INSTALLED.findall(text)]
    pairs = [(name, version) for name, version in pairs if name != "torch" or "PyTorch version:" not in text]
    return _unanimous(pairs + [("torch", found) for found in re.findall(r"PyTorch version: (\d[\w.+]*)", text)])


def variables_in(text: str) -> dict[str, str]:
    return _unanimous(_VARIABLE.findall(text))


def official_torch(version: str) -> Needs | None:
    """The catalog's needs, for a version that names an official build. Nightlies and vendors' own ones do not."""
    release, variant = short(version, 3), local_variant(version)
    row = torch_releases().get(release)
    if not (row and variant and version == f"{release}+{variant}" and release in releases("torch")):
        return None
    if variant not in ("cpu", row.pypi, *row.pytorch.split()):
        return None
    return known("torch", release, variant, "pytorch").needs


def version_problems(patient: Patient, versions: dict[str, str]) -> Iterator[Problem]:
    if needs := patient.builds.get("torch"):
        found = errors(fit(needs, as_the_runtime_sees(patient)).findings)
        if needs.device == "cpu" and any(not gpu.integrated for gpu in patient.gpus):
            found.append(Finding("cpu-only-build", "error", f"It will not use {patient.gpus[0].label}."))
        for finding in found:
            if patient.vendor == "amd" and finding.cause == "gpu-arch-not-in-build" and not patient.variables:
                finding = replace(finding, evidence=(*finding.evidence, "This assumes that no override is set."))
            yield Problem.of(replace(finding, summary=f"torch {versions['torch']}: {finding.summary}"), "forecast")
    yield from mismatches(patient, versions, {})


def errors_in(text: str, machine: Machine) -> Iterator[Problem]:
    from gpurig.diagnose.logs import explain_text

    return (Problem.of(finding, "symptom") for finding in explain_text(text, machine))
