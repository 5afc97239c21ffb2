"""How Python's packaging tools spell a platform: in markers, in wheel tags, for uv and for conda."""

import re
import sys
from functools import cache

from msgspec import Struct

from gpurig.core.machine import Platform

# What packages are resolved for where a Mac's version is unknown.
ASSUMED_MACOS = "15"


class _System(Struct, frozen=True):
    title: str
    sys_platform: str
    platform_system: str
    os_name: str
    tag: str  # a pattern of the start of its wheel tags
    machines: dict[str, str]  # what its Python calls a processor, where that is not Linux's name
    subdirs: dict[str, str]  # conda's, by processor


_SYSTEMS = {
    "linux": _System(
        "Linux", "linux", "Linux", "posix", r"(?:many|musl)?linux(?:\d+|_\d+_\d+)?_", {},
        {"x86_64": "linux-64", "aarch64": "linux-aarch64"},
    ),
    "windows": _System(
        "Windows", "win32", "Windows", "nt", r"win_?", {"x86_64": "AMD64", "aarch64": "ARM64"},
        {"x86_64": "win-64", "aarch64": "win-arm64"},
    ),
    "macos": _System(
        "macOS", "darwin", "Darwin", "posix", r"macosx_\d+_\d+_", {"aarch64": "arm64"},
        {"x86_64": "osx-64", "aarch64": "osx-arm64"},
    ),
}  # fmt: skip

# The processors that the end of a wheel tag stands for, where it is not Linux's name of one.
_TAG_ARCHES = {
    "amd64": ("x86_64",),
    "arm64": ("aarch64",),
    "32": ("i686",),
    "intel": ("x86_64",),
    "universal2": ("x86_64", "aarch64"),
}


def own_os() -> str:
    """The operating system that gpurig itself runs on."""
    return next((name for name, system in _SYSTEMS.items() if system.sys_platform == sys.platform), "linux")


def os_title(os: str) -> str:
    return _SYSTEMS[os].title


def describe_platform(platform: Platform) -> str:
    """As in "Windows on x86_64". A board goes by its own name."""
    if platform.board:
        return platform.board.title()
    return f"{os_title(platform.os)} on {platform.arch}"


def marker_values(platform: Platform, python: str | None = None) -> dict[str, str]:
    """The environment for PEP 508 markers, without extras. Without `python`, markers see gpurig's own."""
    system = _SYSTEMS[platform.os]
    values = {
        "sys_platform": system.sys_platform,
        "platform_system": system.platform_system,
        "os_name": system.os_name,
        "platform_machine": system.machines.get(platform.arch, platform.arch),
        "extra": "",
    }
    if python:
        major, minor, patch, *_ = (*re.findall(r"\d+", python), "0", "0")
        values |= {"python_version": f"{major}.{minor}", "python_full_version": f"{major}.{minor}.{patch}"}
    return values


@cache
def platforms_of_tag(tag: str) -> tuple[Platform, ...]:
    """Those that one platform tag of a wheel names. None for "any", and for a system that gpurig does not know."""
    for name, system in _SYSTEMS.items():
        if found := re.fullmatch(rf"{system.tag}(\w+)", tag):
            return tuple(Platform(name, arch) for arch in _TAG_ARCHES.get(found[1], (found[1],)))
    return ()


def platforms_of_filename(filename: str) -> tuple[Platform, ...]:
    """Those that a wheel's name is tagged for."""
    return tuple(dict.fromkeys(platform for tag in _platform_tags(filename) for platform in platforms_of_tag(tag)))


def suits_tag(platform: Platform, tag: str) -> bool:
    """Whether the tag is for this system and processor. The C library and the system's version are not compared."""
    return tag == "any" or Platform(platform.os, platform.arch) in platforms_of_tag(tag)


def suits_filename(platform: Platform, filename: str) -> bool:
    """As `suits_tag`, for a wheel's name."""
    return _suits_ending(platform, filename.rpartition("-")[2])


@cache
def _suits_ending(platform: Platform, ending: str) -> bool:
    """Thousands of names end in the same few tags."""
    return any(suits_tag(platform, tag) for tag in _platform_tags(ending))


def conda_subdir(platform: Platform) -> str | None:
    return _SYSTEMS[platform.os].subdirs.get(platform.arch)


def _platform_tags(filename: str) -> list[str]:
    if not filename.endswith(".whl"):
        return []
    return filename.removesuffix(".whl").rpartition("-")[2].split(".")
