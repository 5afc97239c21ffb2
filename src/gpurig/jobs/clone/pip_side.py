"""Keep as many of a clone's pip pins as the new Python, the machine and the new framework allow."""

import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from gpurig.installers.uv import ConflictError
from gpurig.jobs.check.index import parse_requirement, release_of, releases_matching
from gpurig.jobs.check.tags import glibc_refusal, suits_platform, suits_python
from gpurig.model.actions import InstallWheels, Locked
from gpurig.model.errors import InputError, NothingFitsError
from gpurig.model.machine import Machine
from gpurig.model.sources import Sources
from gpurig.model.specifiers import admits, lowest
from gpurig.net.simple import Link


def listed_files(names: Sequence[str], sources: Sources) -> dict[str, list[Link]]:
    def files_of(name: str) -> list[Link]:
        try:
            return [link for _, link in releases_matching(parse_requirement(f"{name}>=0.dev0"), sources)]
        except (InputError, NothingFitsError):
            return []

    with ThreadPoolExecutor(8) as pool:
        return dict(zip(names, pool.map(files_of, names), strict=True))


def obstacle(files: list[Link], specifier: str, python: str, machine: Machine) -> str | None:
    """Why no release that the specifier admits can be installed. A project that never had wheels is built."""
    admitted = [link for link in files if (release := release_of(link)) and admits(specifier, str(release[1]))]
    if not admitted:
        return "the index does not have it"
    wheels = [link for link in admitted if link.filename.endswith(".whl")]
    here = [link for link in wheels if suits_platform(link.filename, machine)]
    usable = [link for link in here if suits_python(link.filename, python, link.requires_python)]
    if not wheels or any(not glibc_refusal(link.filename, machine) for link in usable):
        return None
    return "its wheel needs a newer glibc" if usable else f"it has no wheel for Python {python} here"


def with_most_pins(
    action: InstallWheels, pins: dict[str, str], lock: Callable[[InstallWheels], tuple[Locked, ...]]
) -> tuple[InstallWheels, tuple[Locked, ...]]:
    """The action with the pins that can stay, and what it resolves to."""
    kept, freed = dict(pins), list[str]()
    while True:
        prefer = {name: version for name in freed if (version := lowest(pins[name]))}
        attempt = replace(
            action,
            constraints=(*action.constraints, *(name + pin for name, pin in kept.items())),
            prefer=action.prefer | prefer,
        )
        try:
            return attempt, lock(attempt)
        except ConflictError as conflict:
            if not kept:
                raise
            # A pin that is let go is still preferred, so letting go of one too many changes nothing.
            blamed = [name for name in kept if re.search(rf"(?<![\w.-]){re.escape(name)}(?![\w-])", conflict.said)]
            for name in blamed or list(kept):
                del kept[name]
                freed.append(name)
