"""Gather and judge the offers of one framework. A costlier route is opened only where it could win."""

import re
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from gpurig.catalog.packages import package_info
from gpurig.catalog.releases import Release, ends_early, releases_for
from gpurig.core.choice import Candidate, Offer
from gpurig.core.findings import VERDICT_ORDER, Finding, errors
from gpurig.core.machine import Device
from gpurig.core.needs import IndexFile, device_of
from gpurig.core.request import RequestedFramework
from gpurig.core.versions import admits, number, short
from gpurig.offers import by_index, conda, source
from gpurig.offers.common import for_targets
from gpurig.offers.published import offers_alone, wheel_offers
from gpurig.resolve import members
from gpurig.resolve.judge import Judge
from gpurig.resolve.rank import WHEEL_PREFERRED_YEARS, best, is_installed, newness, years_behind
from gpurig.resolve.requirements import Inputs
from gpurig.vendors.registry import VENDORS, vendor_of

# tensorflow-rocm 2.14.0.600 is a build of 2.14.0.
_VERSION_WITH_BUILD_NUMBER = re.compile(r"\d+\.\d+\.\d+\.\d{3}")


class Gathered(Struct, frozen=True):
    candidates: list[Candidate]
    wants_channel: bool = False  # conda-forge could win, so its listing belongs in `Inputs.channel`


def gather_candidates(requested: RequestedFramework, device: Device, judge: Judge) -> Gathered:
    """The judged builds that match the request: wheels, then conda-forge's, then builds from source."""
    inputs, name = judge.inputs, requested.framework
    if inputs.only:
        return Gathered([_judge_named(offer, requested, device, judge) for offer in _offers_of(name, inputs.only)])
    if requested.wheel:
        return Gathered([_judge_named(_offers_of(name, inputs.found)[0], requested, device, judge)])
    if name in inputs.stack.members:
        return Gathered(_gather_member_builds(requested, device, judge))
    route = inputs.request.route
    if name in inputs.request.build.wanted:
        route = "source"
    found: list[Candidate] = []
    if route in (None, "wheel"):
        found += _gather_wheels(requested, device, judge)
    has_conda_members = any(inputs.channel.get(member) for member in inputs.stack.members)
    wants_channel = route == "conda" or (
        route is None and (has_conda_members or _conda_could_win(found, requested, device, judge))
    )
    if wants_channel:
        found += _judge_matching(inputs.channel.get(name, ()), requested, device, judge)
    if route == "source" or (route is None and _source_could_win(found, requested, judge)):
        found += _gather_source_builds(requested, device, judge)
    return Gathered(found, wants_channel)


def is_version_wanted(version: str, requested: RequestedFramework) -> bool:
    if admits(requested.specifier, version):
        return True
    return bool(_VERSION_WITH_BUILD_NUMBER.fullmatch(version)) and admits(requested.specifier, short(version, 3))


def _offers_of(name: str, offers: Iterable[Offer]) -> list[Offer]:
    return [offer for offer in offers if offer.package.name == name]


def _judge_named(offer: Offer, requested: RequestedFramework, device: Device, judge: Judge) -> Candidate:
    """A build that was named is taken for the CPU whatever it is, but for a GPU only if it is for that vendor."""
    candidate = judge(offer, requested)
    vendor, built_for = vendor_of(device), vendor_of(device_of(offer.package.variant))
    if vendor is None or built_for is vendor:
        return candidate
    need = f"the GPU needs a build for {vendor.toolkit_title}"
    if built_for is None:
        mismatch = Finding("cpu-only-build", "error", f"The build is built for the CPU only, and {need}.")
    else:
        mismatch = Finding(
            "wrong-vendor-build", "error", f"The build is built for {built_for.toolkit_title}, and {need}."
        )
    return replace(candidate, verdict="fails", findings=(mismatch,))


def _judge_matching(
    offers: Iterable[Offer], requested: RequestedFramework, device: Device, judge: Judge
) -> list[Candidate]:
    return [judge(offer, requested) for offer in offers if _matches(offer, requested, device)]


def _matches(offer: Offer, requested: RequestedFramework, device: Device) -> bool:
    package = offer.package
    return (
        package.name == requested.framework
        and device_of(package.variant) == device
        and requested.variant in (None, package.variant)
        and is_version_wanted(package.version, requested)
    )


def _gather_wheels(requested: RequestedFramework, device: Device, judge: Judge) -> list[Candidate]:
    inputs = judge.inputs
    kernels: tuple[str, ...] = ()
    if vendor := vendor_of(device):
        kernels = vendor.rules.download_targets(judge.gpus)
    list_offers = wheel_offers if requested.companions else offers_alone
    offers = [*list_offers(requested.framework, device, inputs.platform, kernels)]
    offers += [for_targets(offer, kernels) for offer in inputs.found if not offer.terms.brought_by]
    offers += [members.assume_kernels(offer, judge.gpus) for offer in inputs.found if offer.terms.brought_by]
    found = _judge_matching(offers, requested, device, judge)
    if device == "cpu" and not requested.variant:
        found += _gather_last_resorts(requested, judge)
    return found


def _gather_member_builds(requested: RequestedFramework, device: Device, judge: Judge) -> list[Candidate]:
    """The builds of the GPU-bound package that leads a stack with no framework."""
    inputs, name = judge.inputs, requested.framework
    wanted = inputs.stack.members[name]
    allowed = [offer for offer in judge.members.list_offers(wanted) if judge.members.is_permitted(offer)]
    allowed = [offer for offer in allowed if inputs.request.route in (None, offer.route)]
    if any(offer.package.version == wanted.resolved for offer in allowed):
        allowed = [offer for offer in allowed if number(offer.package.version) <= number(wanted.resolved)]
    prebuilt = [offer for offer in allowed if offer.route != "source" and members.suits(offer, device)]
    found = [judge(members.assume_kernels(offer, judge.gpus), requested) for offer in prebuilt]
    compiled = [offer for offer in allowed if offer.route == "source"]
    if not compiled or (best(found) and not inputs.was_compiled(name)) or not all(gpu.arch for gpu in judge.gpus):
        return found

    have = inputs.target.installed.get(name, "").partition("+")[0]
    newest = max(compiled, key=lambda offer: number(offer.package.version))
    if not inputs.request.upgrade:
        newest = next((offer for offer in compiled if offer.package.version == have), newest)
    files = dict.fromkeys(newest.needs, IndexFile(filename="", version=newest.package.version))
    release = Release(newest.package.version, newest.released, files)
    return found + _judge_source_builds(release, requested, device, judge)


def _gather_last_resorts(requested: RequestedFramework, judge: Judge) -> list[Candidate]:
    """PyPI's GPU builds, which also run on a CPU, of a framework whose CPU build is on an index of its own.

    They count once that index is known to be down, or if one is installed.
    """
    inputs, info = judge.inputs, package_info(requested.framework)
    is_down, record = info.index in inputs.ruled_out, inputs.target.record
    if info.published != "index" or not (is_down or (record and record.device == "cpu")):
        return []
    installed = number(inputs.target.installed.get(info.name, ""))
    versions = [each for each in releases_for(info.name, inputs.platform) if is_down or number(each) == installed]
    on_pypi = by_index.pypi_offers(info, versions, inputs.platform)
    found = []
    for vendor in VENDORS:
        found += [replace(each, last_resort=True) for each in _judge_matching(on_pypi, requested, vendor.device, judge)]
    return [candidate for candidate in found if is_down or is_installed(candidate, inputs.target)]


def _conda_could_win(wheels: list[Candidate], requested: RequestedFramework, device: Device, judge: Judge) -> bool:
    inputs, record = judge.inputs, judge.inputs.target.record
    uses_conda = record is not None and any(package.index == "conda-forge" for package in record.packages)
    if not uses_conda and _has_good_wheel(wheels) and not ends_early(requested.framework, inputs.platform):
        return False
    expected = conda.expected_offers(requested.framework, inputs.platform)
    if not any(device_of(offer.package.variant) == device for offer in expected):
        return False
    if uses_conda:
        return True
    # Judged as if the environment were new, so that a venv in the way is named as the reason.
    fresh = Judge(_with_new_environment(inputs), judge.gpus)
    winner = best(wheels + _judge_matching(expected, requested, device, fresh))
    return winner is not None and winner.offer.route == "conda"


def _has_good_wheel(wheels: list[Candidate]) -> bool:
    """Whether the best wheel is recent, and fits without PTX or a new driver."""
    leader = best(wheels)
    if leader is None or leader.verdict != "fits" or leader.jit or leader.replaces:
        return False
    return years_behind(leader, max(wheels, key=newness)) <= WHEEL_PREFERRED_YEARS


def _source_could_win(prebuilt: list[Candidate], requested: RequestedFramework, judge: Judge) -> bool:
    """Hours of compiling are no answer to an index that is down, or to an environment of the wrong kind."""
    inputs = judge.inputs
    if inputs.was_compiled(requested.framework):
        return True  # so that what was compiled last time stays
    if best(prebuilt):
        return False
    lasting = {key: why for key, why in inputs.ruled_out.items() if why.cause != "download-failed"}
    fresh = Judge(replace(_with_new_environment(inputs), ruled_out=lasting), judge.gpus)
    return all(fresh(candidate.offer, requested).verdict == "fails" for candidate in prebuilt)


def _with_new_environment(inputs: Inputs) -> Inputs:
    return replace(inputs, target=replace(inputs.target, kind=None))


def _gather_source_builds(requested: RequestedFramework, device: Device, judge: Judge) -> list[Candidate]:
    """For each release, the build with the toolkit that fits best."""
    if not all(gpu.arch for gpu in judge.gpus):
        return []  # a build is for named targets only
    found = []
    for release in source.buildable(requested.framework, judge.inputs.platform):
        if admits(requested.specifier, release.version):
            found += _judge_source_builds(release, requested, device, judge)
    return found


def _judge_source_builds(
    release: Release, requested: RequestedFramework, device: Device, judge: Judge
) -> list[Candidate]:
    """The build that is in place, or else the one with the toolkit that fits best."""
    offers = source.source_offers(
        requested.framework, release, device, source.arches(judge.gpus), judge.inputs.platform
    )
    judged = [judge(offer, requested) for offer in offers if requested.variant in (None, offer.package.variant)]
    if kept := [candidate for candidate in judged if _is_kept(candidate, requested, judge.inputs)]:
        return [judge(replace(candidate.offer, in_place=True), requested) for candidate in kept]
    return sorted(judged, key=_cost_of_building)[:1]


def _is_kept(candidate: Candidate, requested: RequestedFramework, inputs: Inputs) -> bool:
    """What was compiled for this environment stays, unless the request asks for a build from source."""
    if inputs.request.route == "source" or requested.framework in inputs.request.build.wanted:
        return False
    return inputs.was_compiled(requested.framework) and is_installed(candidate, inputs.target)


def _cost_of_building(candidate: Candidate) -> tuple[object, ...]:
    """A sort key. Ties go to the recipe's own order."""
    needs = next(iter(candidate.offer.needs.values()))
    return (
        VERDICT_ORDER.index(candidate.verdict),
        len(errors(candidate.findings)),
        bool(candidate.replaces),
        candidate.override is not None,
        bool(source.rebuilt_targets(needs)),
    )
