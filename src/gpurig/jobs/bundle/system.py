"""Gather a plan's system packages, with their signed indexes and keys, for a machine without a network."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from gpurig.model.errors import BusyError, InputError
from gpurig.model.plan import Plan
from gpurig.model.sources import Sources
from gpurig.model.system_actions import AddRepository, EnableComponents, InstallPackages, SystemChange, WriteFiles
from gpurig.planning.shell import Lowered, lower, quote
from gpurig.planning.shell.repositories import apt_key_path, apt_preferences, one_word
from gpurig.system.downloads import bundled_name, fetch
from gpurig.system.failure import failure_of
from gpurig.system.shell import run_script
from gpurig.system.target import must_be


def gather(plan: Plan, folder: Path, sources: Sources, root: Path | None, say: Callable[[str], None]) -> None:
    """Uses the sources of this system or of `root`, and changes neither. A plan without packages gathers nothing."""
    actions = [step.action for step in plan.steps if isinstance(step.action, SystemChange)]
    installs = [action for action in actions if isinstance(action, InstallPackages)]
    if not installs:
        return
    if installs[0].manager != "apt":
        summary = f"gpurig cannot bundle packages for {installs[0].manager}, only for apt."
        raise InputError(summary, "Add --no-system, and bring the driver or toolkit from a mirror of your own.")
    try:
        must_be(installs[0].system, root)
    except BusyError as error:
        raise InputError(str(error), "Make the bundle on that distribution, or with --root IMAGE of it.") from None
    (folder / "downloads").mkdir(parents=True, exist_ok=True)
    for url in filter(None, (lower(action).download for action in actions)):
        (folder / bundled_name(url)).write_bytes(fetch(url, sources))
    say("Fetching the system packages")
    lines = (
        "begin_gathering",
        *_sources(actions, sources),
        "refresh_lists",
        *(line for action in installs for line in _packages(action)),
        "gather_indexes",
        f'chown -R {os.getuid()}:{os.getgid()} "$BUNDLE/"',
    )
    script = Lowered(check="", do="", commands=(), manager="apt").script("\n".join(lines))
    result = run_script(script, root, privileged=False, bundle=folder, say=say)
    if not result.ok:
        raise failure_of(result)


def _sources(actions: Sequence[SystemChange], sources: Sources) -> Iterator[str]:
    components = [name for action in actions if isinstance(action, EnableComponents) for name in action.components]
    if components:
        yield f'lacking_sources {quote(*components)} >"$WORK/more" && mv "$WORK/more" "$WORK/sources/more.list"'
    for action in actions:
        files = action.files if isinstance(action, WriteFiles) else {}
        if isinstance(action, AddRepository):
            files, suite = apt_preferences(action), action.suite if action.suite == "/" else f"{action.suite} main"
            key = f'"$BUNDLE"/{bundled_name(action.key)} {quote(apt_key_path(action))}'
            yield f"gather_source {quote(one_word(sources.mirrored(action.url)), suite)} {key}"
        for path, text in files.items():
            if path.startswith("/etc/apt/preferences.d/"):
                yield f'write_file "$WORK/preferences"/{quote(Path(path).name, "644", text)}'


def _packages(action: InstallPackages) -> Iterator[str]:
    """Every alternative that can be had, since the target will choose among them again."""
    needed = action.packages[1:] if action.url else action.packages
    problem = quote(f"Not all of {' '.join(needed)} and their dependencies can be fetched.", "Check apt's sources.")
    yield f"gather_packages {quote(*needed)} || stop_with 7 repo-misconfigured {problem}"
    for more in (*action.one_of, *((name,) for name in action.optional)):
        yield f"gather_packages {quote(*needed, *more)} || [ $? != 7 ] || exit 7"
