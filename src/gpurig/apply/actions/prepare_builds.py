"""Check and fetch what a plan's builds need. Only the cache changes."""

from gpurig.apply.actions.compile import edited, save, undo
from gpurig.apply.context import Context
from gpurig.apply.journal import Saved
from gpurig.host.folders import built_wheel
from gpurig.model.build_actions import PrepareBuilds

__all__ = ["check", "do", "edited", "save", "undo"]


def check(action: PrepareBuilds, context: Context) -> bool:
    return all(built_wheel(build.key) for build in action.builds)


def do(action: PrepareBuilds, saved: Saved, context: Context) -> None:
    from gpurig.building.compile import prepare

    context.findings.extend(prepare(action, context.sources, context.say))
