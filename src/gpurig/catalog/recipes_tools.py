"""Where the tools of a build come from, and which packages are torch extensions."""

from functools import cache

from msgspec import Struct

from gpurig.catalog.load import curated
from gpurig.catalog.sourced import Sourced
from gpurig.model.machine import Os
from gpurig.model.versions import older, within


class CudaPackages(Sourced, frozen=True, kw_only=True):
    """conda-forge's packages for a span of CUDA releases. `{cuda}` stands for the release."""

    versions: str
    glibc: str
    compiler: tuple[str, ...] = ()  # with the headers that torch's own include; empty: conda-forge has no nvcc
    framework: tuple[str, ...] = ()  # what a framework needs beyond that
    runtime: tuple[str, ...]


class _Cudnn(Sourced, frozen=True, kw_only=True):
    glibc: dict[str, str]


class Download(Struct, frozen=True):
    url: str
    sha256: str


class _Runfiles(Sourced, frozen=True, kw_only=True):
    rows: dict[str, Download]


class Bazel(Sourced, frozen=True, kw_only=True):
    binary: str
    archive: str
    java: dict[str, str]  # by span of releases, the JDK that bootstraps them
    sha256: dict[str, str]  # by file name; other files are checked against the .sha256 file beside them


class Libstdcxx(Struct, frozen=True):
    gcc: int
    glibcxx: str
    cxxabi: str
    glibc: str


class _Libstdcxx(Sourced, frozen=True, kw_only=True):
    rows: tuple[Libstdcxx, ...]


class _Extensions(Sourced, frozen=True, kw_only=True):
    names: tuple[str, ...]


class _Tables(Struct):
    glibc: str
    every_build: tuple[str, ...]
    cuda: tuple[CudaPackages, ...]
    cudnn: _Cudnn
    runfiles: _Runfiles
    bazel: Bazel
    libstdcxx: _Libstdcxx
    extensions: _Extensions


@cache
def tools() -> _Tables:
    return curated("recipes/tools", _Tables)


def cuda_packages(version: str) -> CudaPackages:
    return next(row for row in tools().cuda if within(version, row.versions))


def cudnn_glibc(cuda: str) -> str | None:
    return next((glibc for span, glibc in tools().cudnn.glibc.items() if within(cuda, span)), None)


def is_extension(name: str) -> bool:
    return name in tools().extensions.names


def libstdcxx_of(os: Os) -> Libstdcxx:
    """What the machine has at least: as it was probed, or else as its glibc suggests."""

    def has(row: Libstdcxx) -> bool:
        return not (older(os.glibcxx, row.glibcxx) if os.glibcxx else older(os.glibc or "0", row.glibc))

    rows = tools().libstdcxx.rows
    return next(filter(has, reversed(rows)), rows[0])
