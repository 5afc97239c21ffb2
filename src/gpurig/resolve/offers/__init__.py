"""The catalog's official wheels of each framework, as offers."""

from functools import cache
from importlib import import_module

from gpurig.model.needs import Device
from gpurig.model.offer import Offer


@cache
def wheel_offers(framework: str, device: Device, arch: str, gfx: tuple[str, ...] = ()) -> tuple[Offer, ...]:
    """`gfx` are the AMD targets to fetch kernels for, where a build comes in parts."""
    return tuple(import_module(f"{__name__}.{framework}").offers(device, arch, gfx))
