"""CUDA toolkits: their drivers, and the GPUs that they and their libraries serve."""

from functools import cache
from typing import Literal

from msgspec import Struct

from gpurig.catalog.load import curated
from gpurig.catalog.sourced import Sourced
from gpurig.model.versions import number, older, within


class Toolkit(Struct, frozen=True):
    version: str
    paired: str
    minimum: str
    sm: str
    gcc: int


class LibraryReach(Sourced, frozen=True, kw_only=True):
    library: Literal["cuda", "cudnn"]
    versions: str
    sm: str


class _Toolkits(Sourced, frozen=True, kw_only=True):
    rows: tuple[Toolkit, ...]


class _Jetson(Sourced, frozen=True, kw_only=True):
    covered_from: dict[str, str]


class _Tables(Struct):
    toolkits: _Toolkits
    library: tuple[LibraryReach, ...]
    jetson: _Jetson


@cache
def _tables() -> _Tables:
    return curated("cuda", _Tables)


def toolkits() -> tuple[Toolkit, ...]:
    """Oldest first."""
    return _tables().toolkits.rows


@cache
def toolkit(version: str) -> Toolkit | None:
    """The row of this release. An unlisted minor version takes the nearest earlier one of its major version."""
    major = [row for row in toolkits() if number(row.version)[0] == number(version)[0]]
    earlier = [row for row in major if number(row.version) <= number(version)[:2]]
    return earlier[-1] if earlier else next(iter(major), None)


def cuda_level(driver: str) -> str | None:
    """The newest toolkit that this driver serves in full."""
    return next((row.version for row in reversed(toolkits()) if not older(driver, row.paired)), None)


@cache
def reach(library: str, version: str) -> str | None:
    """The span of SM numbers that this release of "cuda" or "cudnn" serves."""
    return next((row.sm for row in _tables().library if row.library == library and within(version, row.versions)), None)


def cudnn_limit(sm: str) -> str | None:
    """The first cuDNN that has dropped this GPU."""
    dropped = (row for row in _tables().library if row.library == "cudnn" and not within(sm, row.sm))
    return next((row.versions.partition("..")[0] for row in dropped), None)


def needs_own_cubin(sm: str, cuda: str | None) -> bool:
    covered_from = _tables().jetson.covered_from.get(sm)
    return covered_from is not None and (cuda is None or older(cuda, covered_from))
