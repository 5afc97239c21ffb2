"""Distributions that are installed twice, hidden by a copy elsewhere, or made for another Python."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from gpurig.catalog.projects import family_of, framework_of, projects
from gpurig.diagnose.doctor.origins import set_in
from gpurig.diagnose.doctor.patient import Patient, Surveyed
from gpurig.diagnose.doctor.problem import Problem, Repair
from gpurig.diagnose.doctor.roles import may_change, owner_of
from gpurig.host.environment import Distribution
from gpurig.model.findings import Severity
from gpurig.model.versions import number, short
from gpurig.model.wording import listed

_DUPLICATE = "duplicate-install"
_EXTENSION = re.compile(r"\.cpython-3(\d{1,2})[a-z]*-[\w-]+\.so,")


def check(patient: Patient) -> Iterator[Problem]:
    if environment := patient.environment:
        yield from _for_another_python(patient, environment)
        yield from _doubled(patient, environment)
        yield from _over_conda(patient, environment)
        yield from _hidden(patient, environment)


def _matters(name: str) -> bool:
    return bool(owner_of(name)) or name == "numpy" or name.startswith("nvidia-") or "triton" in name


def _text(path: Path) -> str:
    return path.read_text(errors="replace") if path.is_file() else ""


def _for_another_python(patient: Patient, environment: Surveyed) -> Iterator[Problem]:
    """By the names of its extensions, which a renaming leaves as they were. No binary is opened."""
    for name, found in patient.installed.items():
        if "-any" in _text(found.info / "WHEEL"):
            continue
        record = _text(found.info / "RECORD")
        built = sorted({f"3.{minor}" for minor in _EXTENSION.findall(record)}, key=number)
        if not built or short(environment.version) in built or ".abi3.so," in record:
            continue
        summary = f"{name} {found.version} holds code for Python {listed(built)}, and runs under {environment.version}."
        framework = framework_of(name)
        if not environment.owns(found):
            origins, fix = set_in(patient, "PYTHONPATH"), f"Take {found.info.parent} off this Python's path."
            severity: Severity = "error" if _matters(name) else "warning"
            yield Problem("python-abi-mismatch", severity, summary, (str(found.info), *origins), fix)
            continue
        repair = Repair(replace=(framework,) if framework else (), reinstall=(name,))
        fix = f"It was renamed or copied here. Reinstall it: `pip install --force-reinstall --no-deps {name}`."
        repair = repair if may_change(patient, name) else Repair()
        yield Problem("python-abi-mismatch", "error", summary, (str(found.info),), fix, repair=repair)


def _doubled(patient: Patient, environment: Surveyed) -> Iterator[Problem]:
    families: dict[tuple[str, Path], list[Distribution]] = defaultdict(list)
    for found in environment.distributions():
        if _matters(found.name) and found.info.suffix == ".dist-info":
            families[family_of(found.name), found.info.parent].append(found)
    for rivals in (rivals for rivals in families.values() if len(rivals) > 1 and _share_files(rivals)):
        names = list(dict.fromkeys(found.name for found in rivals))
        summary = f"{listed(f'{found.name} {found.version}' for found in rivals)} are installed over each other."
        fix = f"Run `pip uninstall {' '.join(names)}` until none is left, then install the one that you want."
        framework = framework_of(names[0])
        if framework and len(names) > 1:
            repair = Repair(replace=(framework,), reinstall=tuple(names))
        else:  # of two versions, the installer that came last wrote the files
            last = max(rivals, key=lambda found: found.info.stat().st_mtime_ns)
            repair = Repair(complete=(framework,) if framework else (), reinstall=(last.name,))
        mendable = may_change(patient, names[0]) and (framework or (len(names) == 1 and not owner_of(names[0])))
        evidence = tuple(str(found.info) for found in rivals)
        yield Problem(_DUPLICATE, "warning", summary, evidence, fix, repair=repair if mendable else Repair())


def _share_files(rivals: list[Distribution]) -> bool:
    """CUDA 13's wheels have a folder of their own, and a metapackage has no files."""
    if len({found.name for found in rivals}) < len(rivals):
        return True
    first, second = ({path for path in found.files() if ".so" in path.name} for found in rivals[:2])
    return not first.isdisjoint(second)


def _over_conda(patient: Patient, environment: Surveyed) -> Iterator[Problem]:
    for found in patient.installed.values():
        framework = framework_of(found.name)
        if not framework or found.name == "jax" or found.is_from_conda or not environment.owns(found):
            continue
        package = projects().framework[framework].conda[0]
        for record in environment.path.glob(f"conda-meta/{package}-[0-9]*.json"):
            if found.info.name not in _text(record):  # else it is conda's own, which was built with pip
                summary = f"pip installed {found.name} {found.version} over conda's {record.stem}."
                fix = f"Run `conda remove --force {package}`, then install {framework} again with one of the two."
                yield Problem(_DUPLICATE, "warning", summary, (str(record),), fix)


def _hidden(patient: Patient, environment: Surveyed) -> Iterator[Problem]:
    for own in environment.every_distribution():
        used = patient.installed[own.name]
        if _matters(own.name) and environment.owns(own) and not environment.owns(used):
            summary = f"{used.name} {used.version} in {used.info.parent} hides the environment's own {own.version}."
            if ".local" in used.info.parts and str(used.info.parent) not in patient.variables.get("PYTHONPATH", ""):
                fix = "Set PYTHONNOUSERSITE=1, or uninstall that copy."
                yield Problem(_DUPLICATE, "warning", summary, fix=fix)
            else:
                yield Problem(_DUPLICATE, "warning", summary, set_in(patient, "PYTHONPATH"), "Unset PYTHONPATH.")
    for framework in patient.builds if patient.live else ():
        for path in (Path(f"{framework}.py"), Path(framework, "__init__.py")):
            if path.is_file() and Path.cwd() not in environment.folders:
                summary = f"{path.absolute()} is imported in place of {framework} by programs in this folder."
                yield Problem(_DUPLICATE, "warning", summary, fix="Rename it, or work in another folder.")
