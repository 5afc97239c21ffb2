"""Questions about pip's version specifiers. packaging is slow to import, so it loads only for a real one."""

import re
from functools import cache

from gpurig.model.environment import canonical
from gpurig.model.versions import number, short

_REQUIREMENT = re.compile(r"\s*([A-Za-z0-9][\w.-]*)\s*(?:\[[^\]]*\])?\s*\(?([^;()]*)\)?\s*(?:;(.*))?")


@cache
def admits(specifier: str, version: str) -> bool:
    if not specifier:
        return True
    from packaging.specifiers import SpecifierSet
    from packaging.version import InvalidVersion

    try:
        return SpecifierSet(specifier).contains(version, prereleases=True)
    except InvalidVersion:
        return False


def both(first: str, second: str) -> str:
    return ",".join(part for part in (first, second) if part)


def overlap(first: str, second: str) -> bool:
    """Whether some version satisfies both. If one does, one lies at or just above a bound."""
    bounds = [".".join(map(str, number(part))) for part in both(first, second).split(",")]
    return any(admits(both(first, second), version) for bound in ("0", *bounds) for version in (bound, f"{bound}.1"))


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
    return canonical(found[1]), "" if specifier.startswith("@") else specifier, (found[3] or "").strip()


def demand(requirements: tuple[str, ...] | list[str], name: str, arch: str = "x86_64") -> str | None:
    """The specifier that these Requires-Dist lines put on `name` on Linux, without extras. None: they do not."""
    found = [parts for parts in map(split, requirements) if parts[0] == name and applies(parts[2], arch=arch)]
    return ",".join(specifier for _, specifier, _ in found if specifier) if found else None


@cache
def applies(marker: str, *, arch: str = "x86_64", python: str | None = None) -> bool:
    if not marker:
        return True
    from packaging.markers import InvalidMarker, Marker

    values = {"platform_system": "Linux", "sys_platform": "linux", "platform_machine": arch, "extra": ""}
    if python:
        values |= {"python_version": short(python), "python_full_version": short(f"{python}.0", 3)}
    try:
        return Marker(marker).evaluate(values)
    except InvalidMarker:
        return False
