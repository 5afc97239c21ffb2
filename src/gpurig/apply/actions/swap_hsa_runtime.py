"""Point torch at the system's HSA runtime. The bundled one stays beside it, for undoing."""

from gpurig.apply.actions.pause import edited
from gpurig.apply.context import Context
from gpurig.apply.journal import Saved
from gpurig.host.process import Result
from gpurig.model.system_actions import SwapHsaRuntime
from gpurig.planning.shell import lower
from gpurig.system.failure import failure_of
from gpurig.system.shell import run_script

__all__ = ["check", "do", "edited", "save", "undo"]


def check(action: SwapHsaRuntime, context: Context) -> bool:
    return _run(action, "check").ok


def save(action: SwapHsaRuntime, context: Context) -> Saved:
    return {}


def do(action: SwapHsaRuntime, saved: Saved, context: Context) -> None:
    if not (result := _run(action, "do")).ok:
        raise failure_of(result)


def undo(action: SwapHsaRuntime, saved: Saved, context: Context) -> None:
    if not (result := _run(action, "undo")).ok:
        raise failure_of(result)


def _run(action: SwapHsaRuntime, part: str) -> Result:
    lowered = lower(action)
    return run_script(lowered.script(getattr(lowered, part)), None, privileged=False)
