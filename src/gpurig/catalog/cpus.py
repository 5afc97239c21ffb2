"""The x86-64 instruction levels."""

from functools import cache

from msgspec import Struct

from gpurig.catalog.load import curated
from gpurig.catalog.sourced import Sourced


class Level(Struct, frozen=True):
    level: int
    march: str
    archspec: str
    flags: tuple[str, ...]


class _Levels(Sourced, frozen=True, kw_only=True):
    rows: tuple[Level, ...]


class _Table(Struct):
    levels: _Levels


@cache
def levels() -> tuple[Level, ...]:
    return curated("cpus", _Table).levels.rows


def flags_of_level(level: int) -> tuple[str, ...]:
    return tuple(flag for row in levels()[1:level] for flag in row.flags)


def level_of(flags: tuple[str, ...]) -> Level:
    return next(row for row in reversed(levels()) if set(flags_of_level(row.level)) <= set(flags))
