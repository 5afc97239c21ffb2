"""A framework with one variant on PyPI and the others on its makers' and AMD's indexes, as torch has."""

import re
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from gpurig.catalog.builds import (
    AmdBuild,
    AmdBuilds,
    VariantIndex,
    amd_builds,
    indexed_releases,
    is_main_platform,
    known,
    pairing_rules,
    releases_on,
    rocm_index,
    variant_index,
)
from gpurig.catalog.load import matches
from gpurig.catalog.packages import PackageInfo, package_info
from gpurig.catalog.releases import Release, releases_for
from gpurig.catalog.rocm import targets
from gpurig.core.choice import Companion, Offer, VendorIndex
from gpurig.core.environment import Package
from gpurig.core.machine import Device, Platform
from gpurig.core.needs import Needs, amd_label, device_of, toolkit_of, variant_of
from gpurig.core.versions import admits, find_specifier, number, within
from gpurig.offers.common import (
    device_extras,
    file_needs,
    hashes,
    new_amd_build,
    new_amd_needs,
    shared_pins,
    with_cudnn,
    without_label,
)

Listed = dict[str, dict[str, Release]]  # the releases of each companion
Companions = dict[str, tuple[Companion, ...]]

_DEVICE_EXTRA = re.compile(r"extra *== *.device-(gfx[0-9a-f]+)[\"']")


def offers(info: PackageInfo, device: Device, platform: Platform, gfx: tuple[str, ...]) -> Iterator[Offer]:
    on_pypi = releases_for(info.name, platform)
    for release in on_pypi.values():
        variant = _pypi_variant(info, release, platform)
        if device_of(variant) == device:
            yield _pypi_offer(info, release, variant, platform)
        elif device == "cpu":
            # Where the makers have no index, as for macOS, the one build is that for the CPU too.
            yield from _index_offers(info, release, ["cpu"], platform) or [_pypi_offer(info, release, "cpu", platform)]
    for row in releases_on(info.name, platform).values():
        variants = row.variants.split()
        if not row.pypi:
            variants.insert(0, "cpu")
        if model := on_pypi.get(row.like or row.version):
            release = replace(model, version=row.version)
            yield from _index_offers(info, release, [each for each in variants if device_of(each) == device], platform)
    yield from _amd_offers(info, device, platform, gfx)


def pypi_offers(info: PackageInfo, versions: Iterable[str], platform: Platform) -> list[Offer]:
    """PyPI's own builds of these releases, for whichever device, with their companions."""
    releases = [releases_for(info.name, platform)[version] for version in versions]
    alone = [_pypi_offer(info, release, _pypi_variant(info, release, platform), platform) for release in releases]
    return [add_companions(offer, platform) for offer in alone]


def add_companions(offer: Offer, platform: Platform) -> Offer:
    """`offers` leaves them out of all but AMD's builds: listing them takes longer than the rest of a plan."""
    if offer.package.index not in ("pypi", package_info(offer.package.name).index):
        return offer
    return replace(offer, companions=companions_of(offer.package, platform))


def companions_of(build: Package, platform: Platform) -> Companions:
    """Those that the catalog has for this build of a framework, in order of preference."""
    names = package_info(build.name).companions
    if build.version not in indexed_releases(build.name):
        return _listed_companions(build, platform, {name: releases_for(name, platform) for name in names})
    return {name: tuple(_paired_companions(name, build, platform)) for name in names}


def new_pypi_offer(info: PackageInfo, release: Release, platform: Platform, companions: Listed) -> Offer:
    """For a release on PyPI that the catalog lacks."""
    offer = _pypi_offer(info, release, _pypi_variant(info, release, platform), platform)
    return replace(offer, companions=_listed_companions(offer.package, platform, companions))


def new_index_offer(
    info: PackageInfo, release: Release, variant: str, index: VariantIndex, platform: Platform, companions: Listed
) -> Offer:
    """For a build on the makers' index that the catalog lacks or doubts."""
    release = without_label(release)
    offer = _index_offer(info, release, variant, index, platform)
    documented = known(info.name, release.version, variant, offer.package.index, platform).needs
    return replace(
        offer,
        needs=file_needs(release, documented),
        companions=_listed_companions(offer.package, platform, companions),
        doubt=None,
    )


def new_amd_offer(
    info: PackageInfo, release: Release, table: AmdBuilds, platform: Platform, companions: Listed
) -> Offer:
    """For a build on AMD's index that the catalog lacks."""
    build = new_amd_build(release, table)
    offer = _amd_offer(info, release, build, platform, ())
    # Its kernels, and those of its rocBLAS, come in packages of their own: one for each of these extras.
    gfx = tuple(sorted(set(_DEVICE_EXTRA.findall("\n".join(release.sample.requires)))))
    needs = new_amd_needs(info.name, release, build, platform)
    listed = _listed_companions(offer.package, platform, _prefer_earlier_pairs(companions, table, build.version))
    return replace(
        offer,
        needs={python: replace(own, gfx=gfx, rocblas=gfx or None) for python, own in needs.items()},
        companions={name: tuple(_on_amd_index(each, build, ()) for each in found) for name, found in listed.items()},
    )


def _pypi_variant(info: PackageInfo, release: Release, platform: Platform) -> str:
    """For a release that the catalog lacks, its file tells, or else the last release that the catalog has."""
    rows = releases_on(info.name, platform)
    if release.version in rows:
        return rows[release.version].pypi
    if release.sample.needs:
        return variant_of(release.sample.needs)
    last = next((row.pypi for row in reversed(rows.values())), "cpu")
    return variant_of(Needs(device=device_of(last)))


def _pypi_offer(info: PackageInfo, release: Release, variant: str, platform: Platform) -> Offer:
    facts, pins = known(info.name, release.version, variant, "pypi", platform), shared_pins(release)
    package = Package(info.name, release.version, variant, "pypi")
    return Offer(
        route="wheel",
        package=package,
        released=release.released,
        needs=file_needs(release, with_cudnn(facts.needs, pins)),
        # "===", since "==" would also take a local build such as 2.13.0+cpu from the user's other indexes.
        requirements=(f"{info.name}==={release.version}",),
        constraints=facts.constraints,
        size=release.sample.size,
        hashes=hashes(release),
        pins=pins if toolkit_of(variant) else {},
        caveats=facts.caveats,
    )


def _index_offers(info: PackageInfo, release: Release, variants: list[str], platform: Platform) -> list[Offer]:
    index = variant_index(info.name, release.version, platform)
    if index is None:
        return []
    return [_index_offer(info, release, variant, index, platform) for variant in variants]


def _index_offer(info: PackageInfo, release: Release, variant: str, index: VariantIndex, platform: Platform) -> Offer:
    """PyPI's files of the release give the Pythons and the date of those on the makers' index."""
    package = Package(info.name, release.version, variant, info.index or info.name)
    facts = known(info.name, release.version, variant, package.index, platform)
    row = releases_on(info.name, platform).get(release.version)
    doubt = None
    if row and variant in row.doubtful.split():
        doubt = "No source confirms that this variant was published."
    return Offer(
        route="wheel",
        package=package,
        released=release.released,
        needs={python: facts.needs for python in release.files if within(python, index.pythons)},
        # No label: each of these indexes holds one variant, and its oldest files have none.
        requirements=(f"{info.name}=={release.version}",),
        constraints=facts.constraints,
        vendor_index=VendorIndex(index.url.format(variant=variant)),
        fallback=row is not None and variant in row.unlisted.split(),
        doubt=doubt,
        caveats=facts.caveats,
    )


def _amd_offers(info: PackageInfo, device: Device, platform: Platform, gfx: tuple[str, ...]) -> Iterator[Offer]:
    on_pypi = releases_for(info.name, platform)
    if table := amd_builds(info.name, platform):
        for build in table.builds:
            if device_of(build.variant) == device:
                release = on_pypi[build.version]
                files = {python: file for python, file in release.files.items() if within(python, table.pythons)}
                yield _amd_offer(info, replace(release, files=files), build, platform, gfx)


def _amd_offer(info: PackageInfo, release: Release, build: AmdBuild, platform: Platform, gfx: tuple[str, ...]) -> Offer:
    facts, pythons = known(info.name, build.version, build.variant, "amd", platform), tuple(release.files)
    package = Package(info.name, build.version, build.variant, "amd")
    companions: Companions = {}
    for name, version in build.companions.items():
        companions[name] = (_on_amd_index(_companion(name, version, pythons, package, platform), build, gfx),)
    return Offer(
        route="wheel",
        package=package,
        released=release.released,
        needs=dict.fromkeys(pythons, facts.needs),
        requirements=(f"{info.name}[{device_extras(gfx)}]=={build.version}{amd_label(build.rocm)}",),
        constraints=facts.constraints,
        companions=companions,
        vendor_index=VendorIndex(rocm_index(build.rocm, platform) or ""),
        supported=targets(build.supported),
        caveats=facts.caveats,
    )


def _paired_companions(name: str, build: Package, platform: Platform) -> Iterator[Companion]:
    row, on_pypi = indexed_releases(build.name)[build.version], releases_for(name, platform)
    on_makers_index = build.index == package_info(build.name).index
    for version in row.companions.get(name, "").split():
        rules = pairing_rules(name, version, platform)
        if on_makers_index and any(matches(build.variant, rule.missing) for rule in rules):
            continue
        if release := on_pypi.get(version):
            yield _companion(name, version, tuple(release.files), build, platform, release.sample.requires_python)
        elif is_main_platform(build.name, platform) and (on_makers_index or build.index == "pypi"):
            # PyPI lacks it or has yanked it. An exact pin still gets a yanked file.
            pythons = tuple(releases_for(build.name, platform)[row.like or row.version].files)
            yield _companion(name, version, pythons, build, platform)


def _listed_companions(build: Package, platform: Platform, listed: Listed) -> Companions:
    """Those of an index whose own pins admit this build, newest first. Of those that pin none, only the newest."""
    found = {}
    for name, by_version in listed.items():
        companions = []
        for position, release in enumerate(reversed(by_version.values())):
            pin = find_specifier(release.sample.requires, build.name, platform)
            if (pin and admits(pin.partition("+")[0], build.version)) or (not pin and position == 0):
                version, limit = release.version.partition("+")[0], release.sample.requires_python
                companions.append(_companion(name, version, tuple(release.files), build, platform, limit))
        found[name] = tuple(companions)
    return found


def _prefer_earlier_pairs(companions: Listed, table: AmdBuilds, version: str) -> Listed:
    """AMD's companions pin no framework. For a release that the catalog has, keep those that went with it before."""
    earlier = [build for build in table.builds if build.version == version]
    kept = {}
    for name, listed in companions.items():
        paired = {number(build.companions[name]) for build in earlier}
        kept[name] = {key: release for key, release in listed.items() if number(key) in paired} or listed
    return kept


def _companion(
    name: str,
    version: str,
    pythons: tuple[str, ...],
    build: Package,
    platform: Platform,
    requires_python: str | None = None,
) -> Companion:
    rules = pairing_rules(name, version, platform)
    if build.index == "pypi":
        specifier = f"==={version}"
    else:
        specifier = next((rule.specifier for rule in rules if rule.specifier), f"=={version}")
    constraints = tuple(pin for rule in rules for pin in rule.constraints)
    package = Package(name, version, build.variant, build.index)
    return Companion(package, name + specifier, pythons, requires_python, constraints)


def _on_amd_index(companion: Companion, build: AmdBuild, gfx: tuple[str, ...]) -> Companion:
    name = companion.package.name
    if package_info(name).device_extras:
        name += f"[{device_extras(gfx)}]"
    return replace(companion, requirement=f"{name}=={companion.package.version}{amd_label(build.rocm)}")
