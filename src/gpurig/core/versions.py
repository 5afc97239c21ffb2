"""Version numbers and pip's version specifiers."""

from __future__ import annotations

import re
from contextlib import suppress
from functools import cache

from gpurig.core.machine import Platform
from gpurig.core.platforms import marker_values
from gpurig.lazy import packaging

_LEADING = re.compile(r"\d+(?:\.\d+)*")

# A name, or a pin to a release. These need no parser, and packaging is slow to import. No dot: x.zip is a file.
PLAIN = re.compile(r"([A-Za-z0-9]+(?:[_-][A-Za-z0-9]+)*)(==[0-9]+(?:\.[0-9]+)*)?")
_REQUIREMENT = re.compile(r"\s*([A-Za-z0-9][\w.-]*)\s*(?:\[[^\]]*\])?\s*\(?([^;()]*)\)?\s*(?:;(.*))?")


@cache
def number(version: str) -> tuple[int, ...]:
    """The first dotted number in the text: "6.8.0-52-generic" gives (6, 8, 0)."""
    found = _LEADING.search(version)
    if found is None:
        return ()
    return tuple(map(int, found[0].split(".")))


def build_number(filename: str) -> int:
    """From a wheel's build tag, or -1. Of two files that differ only in it, installers take the higher."""
    parts = filename.split("-")
    if len(parts) == 6 and filename.endswith(".whl") and (found := re.match(r"\d+", parts[2])):
        return int(found[0])
    return -1


def is_older(have: str, need: str) -> bool:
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
    if not dots:
        last = first
    low, high = number(first), number(last)
    padded = version + (0,) * 4
    return padded[: len(low)] >= low and padded[: len(high)] <= high


def canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


@cache
def _specifier_set(specifier: str) -> packaging.specifiers.SpecifierSet:
    """Old metadata holds clauses that are invalid today. As in uv, >=1.1.* means >=1.1. Others say nothing."""

    valid = packaging.specifiers.SpecifierSet(prereleases=True)
    for clause in specifier.split(","):
        with suppress(packaging.specifiers.InvalidSpecifier):
            valid &= re.sub(r"^(\s*[<>].*?)\.?\*\s*$", r"\1", clause)
    return valid


@cache
def admits(specifier: str, version: str) -> bool:
    return not specifier or _specifier_set(specifier).contains(version)


def join_specifiers(first: str, second: str) -> str:
    return ",".join(part for part in (first, second) if part)


def overlap(first: str, second: str) -> bool:
    """Whether some version satisfies both."""
    return not _specifier_set(join_specifiers(first, second)).is_unsatisfiable()


def lowest(specifier: str) -> str | None:
    found = re.search(r"(?:==|>=|~=)\s*(\d+(?:\.\d+)*)", specifier)
    return found[1] if found else None


@cache
def split(requirement: str) -> tuple[str, str, str]:
    """A well-formed requirement's canonical name, specifier and marker."""
    found = _REQUIREMENT.match(requirement)
    if found is None:
        return "", "", ""
    specifier = found[2].replace(" ", "")
    if specifier.startswith("@"):
        specifier = ""
    return canonical(found[1]), specifier, (found[3] or "").strip()


def find_specifier(requirements: tuple[str, ...] | list[str], name: str, platform: Platform) -> str | None:
    """The specifier that these Requires-Dist lines put on `name` there, without extras. None: they do not."""
    found = [parts for parts in map(split, requirements) if parts[0] == name and applies(parts[2], platform)]
    if not found:
        return None
    return ",".join(specifier for _, specifier, _ in found if specifier)


@cache
def applies(marker: str, platform: Platform, python: str | None = None) -> bool:
    if not marker:
        return True
    try:
        return packaging.markers.Marker(marker).evaluate(marker_values(platform, python))
    except (
        packaging.markers.InvalidMarker,
        packaging.markers.UndefinedComparison,
        packaging.markers.UndefinedEnvironmentName,
    ):
        return False
