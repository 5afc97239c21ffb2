"""Weigh forecasts against what really happened, put the root cause first, and fold its consequences under it."""

from collections.abc import Collection, Sequence
from typing import get_args

from msgspec.structs import replace

from gpurig.catalog.causes import causes
from gpurig.diagnose.doctor.problem import Problem, as_root
from gpurig.model.findings import Severity

# Failures that name no cause.
VAGUE = (
    "computation-failed", "computation-hung", "cpu-fallback", "gpu-not-used", "gpu-fault", "unexplained-crash",
    "wrong-result",
)  # fmt: skip
# A mere warning of these is reason enough for such a failure.
_SUSPECTS = (
    "bad-gfx-override", "igpu-selected", "gpu-hidden", "library-shadowed", "cudnn-version-mismatch",
    "duplicate-install",
)  # fmt: skip
_BENEATH_THE_RUNTIME = ("Driver", "Access")
# What can keep a framework from even being imported.
_STOPS_IMPORTS = ("Host", "Packages", "Libraries")
_ONLY_THE_GPU = ("cpu-only-build", "wrong-vendor-build", "gpu-arch-not-in-build")


def rank(problems: Sequence[Problem], proven: Collection[str | None] = ()) -> list[Problem]:
    """`problems` go from the bottom of the stack up. `proven` are the frameworks that computed; None, the GPU."""
    roots: list[Problem] = []
    for problem in dict.fromkeys(problems):
        if problem.basis == "forecast" and problem.framework in proven:
            problem = _refuted(problem)
        fitting = [at for at, root in enumerate(roots) if _follows(problem, root)]
        if twins := [at for at, root in enumerate(roots) if _is_twin(problem, root)]:
            roots[twins[0]] = replace(roots[twins[0]], evidence=(*roots[twins[0]].evidence, problem.summary))
        elif shallower := [at for at, root in enumerate(roots) if _goes_deeper(problem, root)]:
            roots[shallower[0]] = _with_consequence(as_root(problem), roots[shallower[0]])
        elif fitting:
            at = min(fitting, key=lambda at: _doubt(roots[at], problem))
            roots[at] = _with_consequence(roots[at], problem)
        else:
            roots.append(problem)
    return sorted(roots, key=lambda problem: (get_args(Severity).index(problem.severity), problem.basis != "proof"))


def _refuted(problem: Problem) -> Problem:
    """A broken pin may still strike in code that the computation did not reach."""
    lasting = problem.severity == "error" and problem.cause in ("companion-mismatch", "numpy-abi-mismatch")
    evidence = (*problem.evidence, "It works here all the same.")
    return replace(problem, severity="warning" if lasting else "note", evidence=evidence)


def _is_twin(problem: Problem, root: Problem) -> bool:
    """Two forecasts that one repair answers."""
    same = (problem.cause, problem.severity, problem.repair) == (root.cause, root.severity, root.repair)
    return same and bool(root.repair) and problem.basis == root.basis == "forecast"


def _goes_deeper(said: Problem, root: Problem) -> bool:
    """A message, such as a pasted one, that surely names the reason for what was read off the machine."""
    sure = said.basis == "symptom" and said.severity == root.severity == "error" and not said.rivals
    return sure and root.cause == "driver-not-loaded" and _area(said) == "Driver" and root.cause in _explained_by(said)


def _follows(symptom: Problem, root: Problem) -> bool:
    if symptom.basis != "symptom" or "note" in (symptom.severity, root.severity):
        return False
    if root.framework and symptom.framework and root.framework != symptom.framework:
        return False
    if root.cause == symptom.cause or root.basis == "proof":
        return True
    if root.severity != "error" and root.cause not in _SUSPECTS:
        return False
    beneath = root.severity == "error" and (_area(root) in _BENEATH_THE_RUNTIME or bool(root.repair.system))
    if symptom.on_import and (_area(root) not in _STOPS_IMPORTS or root.cause in _ONLY_THE_GPU):
        return beneath and any("libcuda.so" in line for line in symptom.evidence)
    # Without a working driver or access, the runtimes' messages are guesses.
    guess = beneath and root.basis == "fact" and symptom.framework and _area(symptom) in _BENEATH_THE_RUNTIME
    return bool(guess) or symptom.cause in (*VAGUE, *_explained_by(root)) or root.cause in symptom.rivals


def _area(problem: Problem) -> str:
    return causes()[problem.cause].area if problem.cause in causes() else ""


def _explained_by(problem: Problem) -> tuple[str, ...]:
    return causes()[problem.cause].explains if problem.cause in causes() else ()


def _doubt(root: Problem, symptom: Problem) -> tuple[bool, ...]:
    return root.basis != "proof", root.cause != symptom.cause, root.severity != "error"


def _with_consequence(root: Problem, result: Problem) -> Problem:
    lines = [line for line in result.evidence if not line.startswith(("This machine has", "As a result"))]
    evidence = (*root.evidence, f"As a result: {result.summary}", *(f"  {line}" for line in lines[-2:]))
    return replace(root, severity="error" if result.severity == "error" else root.severity, evidence=evidence)
