"""NVIDIA's driver and toolkit as system packages."""

from functools import cache
from typing import Literal

from msgspec import Struct

from gpurig.catalog.load import curated
from gpurig.catalog.sourced import Sourced
from gpurig.catalog.systems import ForSystems
from gpurig.model.machine import Module

CUDA_REPOSITORIES = "https://developer.download.nvidia.com/compute/cuda/repos"
FOLDER_OF_ARCH = {"x86_64": "x86_64", "aarch64": "sbsa"}


class CudaRepository(ForSystems, frozen=True, kw_only=True):
    distro: str
    key: str
    cuda: str
    components: str = ""


class OwnToolkit(ForSystems, frozen=True, kw_only=True):
    cuda: str
    packages: str
    components: str


class DriverPackages(ForSystems, frozen=True, kw_only=True):
    origin: str
    branches: str = ".."
    module: Module | None = None
    packages: str
    prebuilt: str = ""
    module_package: str = ""
    components: str = ""
    stream: str = ""
    lock: str = ""  # the plug-in that holds the branch, where there are no streams
    builder: Literal["dkms", "akmods", "package", "signed"] = "dkms"
    rolling: bool = False  # the names follow the current branch


class DriverRepository(ForSystems, frozen=True, kw_only=True):
    name: str
    url: str
    key: str
    key_package: str = ""


class Extra(ForSystems, frozen=True, kw_only=True):
    part: str
    cuda: str = ".."
    packages: str


class _Family(Sourced, frozen=True, kw_only=True):
    owned: str
    shared: str


class NvidiaPackages(Struct):
    family: _Family
    repository: tuple[CudaRepository, ...]
    toolkit: tuple[OwnToolkit, ...]
    driver: tuple[DriverPackages, ...]
    driver_repository: tuple[DriverRepository, ...]
    extra: tuple[Extra, ...]


@cache
def nvidia_packages() -> NvidiaPackages:
    return curated("nvidia_packages", NvidiaPackages)
