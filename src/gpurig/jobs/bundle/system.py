"""Gather a plan's system packages, with their indexes and keys, for a machine without a network."""

import os
from collections.abc import Callable
from pathlib import Path

from gpurig.model.errors import BusyError, InputError
from gpurig.model.plan import Plan
from gpurig.model.sources import Sources
from gpurig.model.system_actions import InstallPackages, SystemChange
from gpurig.planning.shell import lower, quote
from gpurig.planning.shell.gathering import bundled_name, gathering_script
from gpurig.system.downloads import fetch
from gpurig.system.failure import failure_of
from gpurig.system.shell import run_script
from gpurig.system.target import must_be


def gather(plan: Plan, folder: Path, sources: Sources, root: Path | None, say: Callable[[str], None]) -> None:
    """Uses the sources of this system or of `root`, and changes neither. A plan without packages gathers nothing."""
    actions = [step.action for step in plan.steps if isinstance(step.action, SystemChange)]
    first = next((action for action in actions if isinstance(action, InstallPackages)), None)
    if first is None:
        return
    if first.manager == "yum":
        fix = "Add --no-system, and bring the driver or toolkit from a mirror of your own."
        raise InputError("gpurig cannot bundle packages with yum.", fix)
    try:
        must_be(first.system, root)
    except BusyError as error:
        raise InputError(str(error), "Make the bundle on that distribution, or with --root IMAGE of it.") from None
    (folder / "downloads").mkdir(parents=True, exist_ok=True)
    for url in filter(None, (lower(action).download for action in actions)):
        (folder / bundled_name(url)).write_bytes(fetch(url, sources))
    say("Fetching the system packages")
    script = gathering_script(plan.steps, first.manager, sources.mirrored)
    # Also after a failure, so that the folder can be cleared away.
    give_back = f'chown -R {os.getuid()}:{os.getgid()} "$BUNDLE/"'
    script = f"trap {quote(give_back)} EXIT\n(\n{script}\n)"
    # dnf and zypper download only for root.
    result = run_script(script, root, privileged=first.manager != "apt", bundle=folder, say=say)
    if not result.ok:
        raise failure_of(result)
