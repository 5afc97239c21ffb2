"""Dotted version numbers of drivers, toolkits and C libraries, compared as numbers."""

import re
from functools import cache

_LEADING = re.compile(r"\d+(?:\.\d+)*")


@cache
def number(version: str) -> tuple[int, ...]:
    """The first dotted number in the text: "6.8.0-52-generic" gives (6, 8, 0)."""
    found = _LEADING.search(version)
    return tuple(map(int, found[0].split("."))) if found else ()


def build_number(filename: str) -> int:
    """From a wheel's build tag, or -1. Of two files that differ only in it, installers take the higher."""
    parts = filename.split("-")
    found = re.match(r"\d+", parts[2]) if len(parts) == 6 and filename.endswith(".whl") else None
    return int(found[0]) if found else -1


def older(have: str, need: str) -> bool:
    """Whether `have` is surely below `need`. "580" is not below "580.65": its tail is unknown."""
    mine = number(have)
    return mine < number(need)[: len(mine)]


def short(version: str, parts: int = 2) -> str:
    return ".".join(map(str, number(version)[:parts]))


@cache
def within(version: str, span: str) -> bool:
    """Match the catalog's spans: "2.6", "2.6..2.14", "2.6..", "..2.14", or several with spaces between.

    Both ends are inclusive and cover their patch releases, so 2.14.1 is within "..2.14".
    """
    return any(_within_one(number(version), part) for part in span.split())


def _within_one(version: tuple[int, ...], span: str) -> bool:
    first, dots, last = span.partition("..")
    low, high = number(first), number(last if dots else first)
    padded = version + (0,) * 4
    return padded[: len(low)] >= low and padded[: len(high)] <= high
