"""Word each problem's fix for this machine: the distribution's own commands, and `--fix` only where it would work."""

import re
from pathlib import Path

from msgspec.structs import replace

from gpurig.diagnose.doctor.problem import Problem, Repair
from gpurig.model.errors import GpurigError
from gpurig.model.machine import Machine
from gpurig.model.plan import Step

# The causes' texts are written for a log's reader, whom they send here.
_SENDS_HERE = re.compile(r"(?:^|(?<=\. ))(?:(?!\. ).)*`gpurig doctor`(?:(?!\. ).)*\.(?: |$)", re.MULTILINE)
_OFFERS_FIX = re.compile(r"Run `gpurig doctor --fix`(?:, or|\. By hand:) (\w)|; or run `gpurig doctor --fix`")
_LAST_RESORT = "The cause is unknown. `gpurig doctor --report` writes what a bug report needs."


def advised(problem: Problem, machine: Machine, root: Path | None, *, can_fix: bool) -> Problem:
    lines = [_general(problem, machine)] if problem.fix or problem.severity != "note" else []
    if problem.repair.system:
        try:
            steps = system_steps(machine, problem.repair, root)
        except GpurigError:  # no recipe for this system
            steps = ()
        if commands := [f"  {line}" for step in steps for line in step.advice]:
            lines = [*(lines if problem.fix else ()), "On this system:", *commands]
        if not any(step.action for step in steps):
            problem = replace(problem, repair=Repair())
    if problem.repair and can_fix and problem.severity != "note":
        lines.append("`gpurig doctor --fix` mends this.")
    return replace(problem, fix="\n".join(filter(None, lines)))


def system_steps(machine: Machine, repair: Repair, root: Path | None) -> tuple[Step, ...]:
    from gpurig.jobs.system_fixes import fix_steps

    if not repair.kernel:
        return fix_steps(machine, repair.system, root)
    # As if that kernel were running, but without the reboot: the GPU works now.
    steps = fix_steps(replace(machine, os=replace(machine.os, kernel=repair.kernel)), repair.system, root)
    return tuple(step for step in steps if step.purpose not in ("reboot", "verify"))


def _general(problem: Problem, machine: Machine) -> str:
    fix = problem.fix
    if not fix:
        from gpurig.catalog.causes import causes
        from gpurig.diagnose.logs.advice import fill
        from gpurig.diagnose.logs.local import remedies

        cause = causes()[problem.cause]
        fix = " ".join([fill(cause.fix, {}), *remedies(cause, machine)])
    elif problem.basis != "symptom" and not problem.repair.system:
        return fix
    fix = _OFFERS_FIX.sub(lambda found: (found[1] or "").upper(), _SENDS_HERE.sub("", fix))
    return fix.strip() or _LAST_RESORT
