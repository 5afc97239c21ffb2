"""A distribution's os-release identity, from the name that it shows to people."""

import re
from functools import cache

from msgspec import Struct

from gpurig.catalog.load import curated
from gpurig.catalog.sourced import Sourced
from gpurig.model.machine import Os


class _Name(Struct, frozen=True, forbid_unknown_fields=True):
    id: str
    pattern: str
    like: str
    parts: int


class _Table(Sourced, frozen=True, kw_only=True):
    names: tuple[_Name, ...]
    codenames: dict[str, dict[str, str]]


@cache
def _table() -> _Table:
    return curated("os_names", _Table)


def os_named(name: str) -> Os | None:
    """Takes "Ubuntu 22.04.4 LTS" or "SUSE Linux Enterprise Server 15 SP5". None for a name that is not listed."""
    row = next((row for row in _table().names if re.search(rf"(?i)\b(?:{row.pattern})", name)), None)
    if row is None:
        return None
    # What is in brackets is an architecture or a kernel as often as a release.
    numbered = re.search(r"(?<![\w.])\d+(?:\.\d+)*", re.sub(r"[ -]SP(?=\d)", ".", name.partition("(")[0]))
    version = ".".join(numbered[0].split(".")[: row.parts]) if numbered else ""
    codename = _table().codenames.get(row.id, {}).get(version)
    return Os(id=row.id, version=version or None, like=tuple(row.like.split()), codename=codename)
