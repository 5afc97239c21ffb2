"""PyTorch's wheels: one variant on PyPI, the others on PyTorch's and AMD's indexes."""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from gpurig.catalog.files import Release, releases
from gpurig.catalog.frameworks import torch_index, torch_releases
from gpurig.catalog.known import known
from gpurig.catalog.projects import projects
from gpurig.model.environment import Package
from gpurig.model.needs import Device, Needs
from gpurig.model.offer import Companion, Offer, VendorIndex
from gpurig.model.specifiers import admits, demand
from gpurig.model.variants import amd_label, device_of, toolkit_of, variant_of
from gpurig.model.versions import within
from gpurig.resolve.offers.common import device_extras, file_needs, hashes, shared_pins, with_cudnn

Listed = dict[str, dict[str, Release]]  # the releases of each companion
_DEVICE_EXTRA = re.compile(r"extra *== *.device-(gfx[0-9a-f]+)[\"']")


def offers(device: Device, arch: str, gfx: tuple[str, ...]) -> Iterator[Offer]:
    for release in releases("torch", arch).values():
        row = torch_releases().get(release.version)
        pypi = pypi_variant(release, arch)
        if device_of(pypi) == device:
            yield pypi_offer(release, pypi, arch)
        others = [("pytorch", "cpu")] if pypi != "cpu" else []
        if row and arch == "x86_64":
            others += [(index, variant) for index in ("pytorch", "amd") for variant in getattr(row, index).split()]
        for index, variant in others:
            if device_of(variant) == device:
                yield vendor_offer(release, variant, index, arch, gfx)


def pypi_variant(release: Release, arch: str) -> str:
    row, sample = torch_releases().get(release.version), release.sample
    if arch != "x86_64" and not any(
        demand(sample.requires, name, arch) for name in shared_pins(release) if "cud" in name
    ):
        return "cpu"
    return row.pypi if row else variant_of(sample.needs or Needs(device="cuda"))


def pypi_offer(release: Release, variant: str, arch: str) -> Offer:
    facts, pins = known("torch", release.version, variant, "pypi"), shared_pins(release)
    package = Package("torch", release.version, variant, "pypi")
    return Offer(
        route="wheel",
        package=package,
        released=release.released,
        needs=file_needs(release, with_cudnn(facts.needs, pins), arch),
        # "===", since "==" would also take a local build such as 2.13.0+cpu from the user's other indexes.
        requirements=(f"torch==={release.version}",),
        constraints=facts.constraints,
        companions=companions_of(package, arch),
        size=release.sample.size,
        hashes=hashes(release),
        pins=pins if variant != "cpu" else {},
        caveats=facts.caveats,
    )


def vendor_offer(release: Release, variant: str, index: str, arch: str, gfx: tuple[str, ...]) -> Offer:
    """PyPI's files of the release stand in for the vendor's where it comes to Pythons and dates."""
    facts, place = known("torch", release.version, variant, index), torch_index(index, variant)
    row = torch_releases().get(release.version)
    package = Package("torch", release.version, variant, index)
    extras = device_extras(gfx) if index == "amd" else ""
    needs = (
        facts.needs if arch == "x86_64" else Needs(cpu_arch=arch, device=facts.needs.device, glibc=facts.needs.glibc)
    )
    doubtful = row is not None and variant in row.doubtful.split()
    return Offer(
        route="wheel",
        package=package,
        released=release.released,
        needs={python: needs for python in release.files if within(python, place.pythons)},
        requirements=(f"torch{extras}=={release.version}{_local_part(package)}",),
        constraints=facts.constraints,
        companions=companions_of(package, arch, extras),
        vendor_index=VendorIndex(place.url.format(variant=variant)),
        doubt="No source confirms that this variant was published." if doubtful else None,
        caveats=facts.caveats,
    )


def measured_offer(release: Release, index: str, variant: str | None, arch: str, listed: Listed) -> Offer:
    """A release newer than the catalog, as it was read from its index."""
    release = replace(release, version=release.version.partition("+")[0])
    variant = variant or pypi_variant(release, arch)
    offer = pypi_offer(release, variant, arch) if index == "pypi" else vendor_offer(release, variant, index, arch, ())
    documented, extras = known("torch", release.version, variant, index).needs, ""
    if index == "amd":
        # Its kernels come in packages of their own, one for each of these extras.
        targets = sorted(set(_DEVICE_EXTRA.findall("\n".join(release.sample.requires))))
        documented, extras = replace(documented, gfx=tuple(targets) or documented.gfx), device_extras(())
        offer = replace(offer, doubt=None if targets else "Its wheel does not say which GPUs it has kernels for.")
    needs = file_needs(release, documented, arch)
    return replace(
        offer,
        needs=offer.needs if index == "pypi" else needs,
        companions=companions_of(offer.package, arch, extras, listed),
    )


def _local_part(package: Package) -> str:
    """Each of PyTorch's indexes holds one variant, and old files there have no local part. AMD's hold several."""
    return amd_label(toolkit_of(package.variant) or "") if package.index == "amd" else ""


def companions_of(
    torch: Package, arch: str = "x86_64", extras: str = "", listed: Listed | None = None
) -> dict[str, tuple[Companion, ...]]:
    listed = listed or {name: releases(name, arch) for name in projects().framework["torch"].companions}
    return {
        name: tuple(
            _companion(name, found[version], torch, extras)
            for version in _paired(name, torch.version, found, arch)
            if version in found
        )
        for name, found in listed.items()
    }


def _paired(name: str, torch: str, listed: dict[str, Release], arch: str) -> list[str]:
    if row := torch_releases().get(torch):
        return str(getattr(row, name)).split()
    # A release newer than the table: go by the companion's own pin, or else take its newest.
    pins = {version: demand(listed[version].sample.requires, "torch", arch) for version in reversed(listed)}
    return [
        version
        for version, pin in pins.items()
        if (admits(pin.partition("+")[0], torch) if pin else version == next(iter(pins)))
    ]


def _companion(name: str, release: Release, torch: Package, extras: str) -> Companion:
    release = replace(release, version=release.version.partition("+")[0])
    if torch.index == "pypi":
        pin = f"==={release.version}"
    elif name == "torchaudio" and within(release.version, "2.11"):
        pin = "==2.11.*" if torch.index != "amd" else f"=={release.version}{_local_part(torch)}"
    else:
        pin = f"=={release.version}{_local_part(torch)}"
    return Companion(
        Package(name, release.version, torch.variant, torch.index),
        f"{name}{extras if name == 'torchvision' else ''}{pin}",
        tuple(release.files),
        release.sample.requires_python,
    )
