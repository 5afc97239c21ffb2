"""What each vendor's `rules` module provides, and the findings that the vendors share."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

from msgspec import UNSET, Struct

from gpurig.catalog.chips import WindowsDriver, maker_named
from gpurig.core.choice import Driver
from gpurig.core.findings import Finding, unknown_build
from gpurig.core.machine import Gpu, Machine
from gpurig.core.needs import Needs
from gpurig.core.versions import is_older

SEE_ALL_RELEASES = "`gpurig plan torch --all` (or tensorflow, or jax) shows the releases that support this GPU."
UNKNOWN_KERNELS = unknown_build("Which GPUs the build has kernels for is unknown.")


class Override(Struct, frozen=True):
    """A setting that makes the runtime report a GPU as another architecture."""

    arch: str  # "gfx1030"
    value: str  # "10.3.0"


class Rules(Protocol):
    """Pure functions: none of them reads the machine or the network."""

    # Builds

    def judge_build(self, needs: Needs, machine: Machine, gpu: Gpu, runs_as: str | None) -> Iterator[Finding]:
        """What keeps the build from running on this GPU. `runs_as` is the architecture of an override."""

    def judge_unused_gpus(self, needs: Needs, machine: Machine, used: Sequence[Gpu]) -> Iterator[Finding]:
        """The machine's other GPUs that stop the build's runtime just by being there."""

    def system_toolkits(self, machine: Machine) -> tuple[str, ...]:
        """The releases of the toolkit that the system has, the default one first."""

    def download_targets(self, gpus: Sequence[Gpu]) -> tuple[str, ...]:
        """The targets to download kernels for, where the vendor publishes one package for each."""

    def cudnn_limit(self, gpus: Sequence[Gpu]) -> str | None:
        """The first release of cuDNN that has dropped one of these GPUs."""

    def conda_cuda(self, machine: Machine, new_driver: Driver | None) -> str | None:
        """The version of conda's virtual package `__cuda`."""

    # Compiling

    compiles_with_system_toolkit: bool  # False where conda-forge has the compiler

    def can_compile(self, arch: str, toolkit: str, cubins: str) -> bool:
        """Whether this release of the toolkit compiles for the GPU. `cubins` is a recipe's limit on the targets."""

    # Drivers

    driver_limits_toolkit: bool  # whether each release of the toolkit has a minimum driver version

    def driver_version(self, machine: Machine) -> str | None:
        """The version of the loaded driver, where the driver has one."""

    def minimum_driver(self, needs: Needs, machine: Machine, gpus: Sequence[Gpu]) -> str | None:
        """The oldest driver that runs the build on all of these GPUs."""

    def judge_driver(self, machine: Machine, gpu: Gpu) -> list[Finding]:
        """Whether the bound driver runs the GPU at all. An error means that one has to be installed."""

    def judge_runtime(self, machine: Machine, gpus: Sequence[Gpu]) -> Finding | None:
        """What is wrong with the libraries that no build brings, and that a container does not get from its host."""

    def runs_with_driver(self, machine: Machine, gpu: Gpu, driver: Driver) -> bool:
        """Whether the GPU is known to work once this driver is installed."""

    def gpus_dropped_by(self, machine: Machine, driver: Driver) -> list[Gpu]:
        """The GPUs that the present driver is bound to, and this one does not support."""

    def with_driver(self, machine: Machine, driver: Driver) -> Machine:
        """The machine as builds see it once this driver is loaded."""

    # Variables

    def selection_variables(self, machine: Machine, listed: Sequence[Gpu], used: Sequence[int]) -> dict[str, str]:
        """The variables that leave the runtime only the `used` positions of the GPUs that it would have `listed`."""

    def active_selection_variables(self, variables: Mapping[str, str]) -> list[str]:
        """The names among `variables` that filter the GPUs, in the order in which the runtime applies them."""

    def visible_gpus(self, listed: Sequence[Gpu], variables: Mapping[str, str]) -> list[Gpu]:
        """Those that the variables leave the runtime, in the order in which a framework numbers them."""

    def overrides(self, needs: Needs, gpus: Sequence[Gpu]) -> list[Override]:
        """The overrides that the catalog has a report on for any of these GPUs, good or bad."""

    def override_variables(self, value: str) -> dict[str, str]:
        """The variables that apply an override."""

    def override_arch(self, value: str) -> str | None:
        """The architecture that an override's value names. None where it is malformed."""


def judge_binding(gpu: Gpu, *kernel_drivers: str) -> Finding | None:
    """An error where the GPU is bound to no kernel driver, or to another than these."""
    if gpu.driver is None:
        return Finding("driver-not-loaded", "error", f"No kernel driver is bound to {gpu.label}.")
    if gpu.driver not in (UNSET, *kernel_drivers):
        return Finding("wrong-driver", "error", f"{gpu.label} is bound to {gpu.driver}, which cannot compute.")
    return None


def judge_windows_driver(gpu: Gpu, version: str | None) -> list[Finding]:
    """Whether Windows runs the GPU with its maker's driver, in the version that the maker asks for."""
    driver = _find_windows_driver(gpu.vendor)
    fix = suggest_windows_driver(gpu.vendor)
    if gpu.driver is None:
        return [Finding("driver-not-loaded", "error", f"{driver.title} does not run {gpu.label}.", fix=fix)]
    if driver.minimum and version is None:
        summary = f"The version of {driver.title} is unknown. It should be {driver.minimum} or newer."
        return [Finding("assumption", "note", summary, fix=f"{driver.url} has the newest.")]
    if driver.minimum and version and is_older(version, driver.minimum):
        summary = f"{driver.title} should be {driver.minimum} or newer; you have {version}."
        return [Finding("driver-too-old", "warning", summary, fix=fix)]
    return []


def suggest_windows_driver(vendor: str | None, minimum: str | None = None) -> str:
    """The fix for a missing or old driver on Windows, and under WSL2."""
    driver = _find_windows_driver(vendor)
    if minimum := minimum or driver.minimum:
        return f"In Windows, install {driver.title} {minimum} or newer ({driver.url})."
    return f"In Windows, install {driver.title} ({driver.url})."


def _find_windows_driver(vendor: str | None) -> WindowsDriver:
    maker = maker_named(vendor)
    assert maker and maker.windows, "a GPU computes only on its maker's systems"
    return maker.windows


def apply_device_list(gpus: Sequence[Gpu], value: str) -> list[Gpu]:
    """Apply a list of numbers and UUIDs as CUDA and ROCm do: it ends at its first item that names no GPU."""
    places: list[int] = []
    for item in map(str.strip, value.split(",")):
        if item.startswith("MIG-") or (item.startswith("GPU-") and not all(gpu.uuid for gpu in gpus)):
            return list(gpus)
        named = [place for place, gpu in enumerate(gpus) if _names_gpu(item, place, gpu)]
        if len(named) != 1:
            break
        places += named
    return [gpus[place] for place in dict.fromkeys(places)]


def _names_gpu(item: str, place: int, gpu: Gpu) -> bool:
    if item.isdecimal():
        return int(item) == place
    return item.startswith("GPU-") and (gpu.uuid or "").startswith(item)


def unsupported_gpu(summary: str, *evidence: str) -> Finding:
    """The error for a build that cannot run on a GPU's architecture."""
    return Finding("gpu-arch-not-in-build", "error", summary, evidence, SEE_ALL_RELEASES)
