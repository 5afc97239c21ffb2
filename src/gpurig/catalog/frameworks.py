"""Which variants of each framework exist, and on which index."""

from functools import cache

from msgspec import Struct

from gpurig.catalog.known import matches
from gpurig.catalog.load import curated
from gpurig.catalog.sourced import Sourced


class TorchRelease(Struct, frozen=True, forbid_unknown_fields=True):
    version: str
    pypi: str
    pytorch: str
    torchvision: str
    torchaudio: str
    amd: str = ""
    doubtful: str = ""


class TorchIndex(Sourced, frozen=True, kw_only=True):
    name: str
    url: str
    variants: str = "*"
    pythons: str = ".."


class TensorflowRocm(Sourced, frozen=True, kw_only=True):
    index: str
    versions: dict[str, str]  # by ROCm release
    url: str | None = None
    flat: bool = False
    local_version: bool = False
    pythons: str = ""


class JaxPlugin(Sourced, frozen=True, kw_only=True):
    project: str
    variant: str
    releases: str = ".."
    extra: str | None = None


class CondaVariants(Sourced, frozen=True, kw_only=True):
    releases: str
    variants: str


class _TorchReleases(Sourced, frozen=True, kw_only=True):
    rows: tuple[TorchRelease, ...]


class _Tables(Struct):
    releases: _TorchReleases | None = None
    index: tuple[TorchIndex, ...] = ()
    rocm: tuple[TensorflowRocm, ...] = ()
    plugin: tuple[JaxPlugin, ...] = ()
    built: tuple[CondaVariants, ...] = ()


@cache
def _tables(name: str) -> _Tables:
    return curated(name, _Tables)


@cache
def torch_releases() -> dict[str, TorchRelease]:
    table = _tables("frameworks/torch").releases
    return {row.version: row for row in table.rows} if table else {}


def torch_index(name: str, variant: str) -> TorchIndex:
    return next(row for row in torch_indexes(name) if matches(variant, row.variants))


def torch_indexes(name: str) -> list[TorchIndex]:
    return [row for row in _tables("frameworks/torch").index if row.name == name]


def tensorflow_rocm() -> tuple[TensorflowRocm, ...]:
    return _tables("frameworks/tensorflow").rocm


def jax_plugins() -> tuple[JaxPlugin, ...]:
    return _tables("frameworks/jax").plugin


def conda_variants(framework: str) -> tuple[CondaVariants, ...]:
    """What conda-forge is expected to have. The channel has the last word."""
    return _tables(f"conda/{framework}").built
