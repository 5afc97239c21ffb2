"""Ask the index how packages that the catalog does not know pin the frameworks.

uv resolves them against stand-in wheels, one per framework release that may be chosen. That takes none of the
frameworks' own metadata, and works where those come from another index.
"""

import tempfile
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from msgspec.structs import replace

from gpurig.catalog.files import releases
from gpurig.catalog.frameworks import torch_releases
from gpurig.catalog.projects import framework_of, parent_of, projects
from gpurig.installers.pylock import Resolution, resolve
from gpurig.model.actions import Platform
from gpurig.model.sources import Sources
from gpurig.model.versions import short


def pulled_in(
    further: Iterable[str],
    constraints: Iterable[str],
    allowed: Mapping[str, list[str]],
    platform: Platform,
    sources: Sources,
    *,
    may_build: bool,
) -> dict[str, str]:
    """The frameworks and companions that the packages need, each at the newest of its `allowed` versions that suits."""
    with tempfile.TemporaryDirectory(prefix="gpurig-") as name:
        limits = list(constraints)
        for framework, row in projects().framework.items():
            versions = {_public(version) for version in allowed.get(framework) or releases(framework)}
            others = {_public(version) for version in releases(framework)} - versions
            for distribution in row.distributions:
                for version in versions:
                    _stand_in(Path(name), distribution, version)
                newest = max(versions, key=_numbers)
                limits.append(
                    f"{distribution}<={newest},>={min(versions, key=_numbers)}" + "".join(f",!={v}" for v in others)
                )
        _companion_stand_ins(Path(name))
        wanted = Resolution(further=list(further), constraints=limits, may_build=may_build)
        locked = resolve(wanted, platform, replace(sources, find_links=(name, *sources.find_links)))
    ours = (file for file in locked if framework_of(file.name) or parent_of(file.name))
    return {framework_of(file.name) or file.name: file.version.partition("+")[0] for file in ours}


def _public(version: str) -> str:
    return short(version, 3)


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")))


def _companion_stand_ins(folder: Path) -> None:
    for name in projects().framework["torch"].companions:
        paired: dict[str, list[str]] = {}
        for row in torch_releases().values():
            for version in getattr(row, name).split():
                paired.setdefault(version, []).append(row.version)
        for version, torches in paired.items():
            _stand_in(folder, name, version, f"Requires-Dist: torch>={torches[0]},<={torches[-1]}\n")


def _stand_in(folder: Path, name: str, version: str, requires: str = "") -> None:
    # A numeric local part outranks the real release and any variant of it.
    stem = f"{name.replace('-', '_')}-{version}+0"
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(
            f"{stem}.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}+0\n{requires}"
        )
