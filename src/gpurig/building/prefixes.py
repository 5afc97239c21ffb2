"""Sets of conda-forge packages, each in a cached prefix of its own."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from gpurig.building.folders import cached, digest
from gpurig.installers import conda
from gpurig.model.actions import InstallConda, Locked, Platform
from gpurig.model.errors import NothingFitsError
from gpurig.model.sources import Sources
from gpurig.model.wording import size

Say = Callable[[str], None]


def prefix(name: str, options: Sequence[tuple[Sequence[str], str]], sources: Sources, say: Say) -> Path:
    """The first option that solves: its specs, and the glibc that its packages have to run on."""

    def fill(folder: Path) -> None:
        files = _first_solution(options, sources)
        say(f"Fetching {name} from conda-forge ({size(sum(file.size or 0 for file in files))})")
        conda.unpack(files, "x86_64", folder, folder, sources)

    return cached("toolchains", digest([(sorted(specs), glibc) for specs, glibc in options]), fill)


def _first_solution(options: Sequence[tuple[Sequence[str], str]], sources: Sources) -> tuple[Locked, ...]:
    failures = []
    for specs, glibc in options:
        action = InstallConda(platform=Platform(python="", glibc=glibc), specs=tuple(specs))
        try:
            return conda.lock(action, Path(os.devnull), sources)
        except NothingFitsError as error:
            failures.append(error)
    raise NothingFitsError(
        "conda-forge cannot put the build tools together.",
        "Try another release or Python, or --system-compiler.",
        cause="toolkit-not-found",
        evidence=(", ".join(options[0][0]), *failures[0].evidence),
    )


def versions_in(folder: Path) -> dict[str, str]:
    names = (record.stem.rsplit("-", 2) for record in sorted(folder.glob("conda-meta/*.json")))
    return {name: version for name, version, _ in names}
