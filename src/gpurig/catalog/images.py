"""What the common container base images hold."""

import re
from functools import cache

from msgspec import Struct
from msgspec.structs import replace

from gpurig.catalog.known import matches
from gpurig.catalog.load import curated
from gpurig.catalog.sourced import Sourced
from gpurig.model.errors import InputError
from gpurig.model.machine import Os


class Image(Struct, frozen=True):
    pattern: str
    os: Os
    python: str | None = None
    setup: str = ""


class Images(Sourced, frozen=True, kw_only=True):
    default: str
    for_conda: str
    setup: dict[str, str]
    rows: tuple[Image, ...]


class _Table(Struct):
    images: Images


@cache
def images() -> Images:
    return curated("images", _Table).images


def image(name: str) -> Image:
    """A registry's prefix makes no difference."""
    tails = (
        [name.split("/", count)[-1] for count in range(name.count("/") + 1)]
        if re.fullmatch(r"[\w./:@-]+", name)
        else []
    )
    row = next((row for row in images().rows if any(matches(tail, row.pattern) for tail in tails)), None)
    if row is None:
        fix = "Use ubuntu:24.04, debian:12, rockylinux:9, python:3.12-slim-bookworm or the like."
        raise InputError(f"What the image {name} holds is unknown.", fix)
    own_python = re.search(r"python:(3\.\d+)", name)
    return replace(row, python=own_python[1] if own_python else row.python, setup=images().setup.get(row.setup, ""))
