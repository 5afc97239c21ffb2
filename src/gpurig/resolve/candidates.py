"""Gather and judge the offers of one framework, opening a costlier route only where it could win."""

import re
from collections.abc import Callable, Iterable, Sequence

from msgspec.structs import replace

from gpurig.model.choice import Candidate
from gpurig.model.findings import Finding
from gpurig.model.needs import Device
from gpurig.model.offer import Offer
from gpurig.model.request import Wish
from gpurig.model.specifiers import admits
from gpurig.model.variants import device_of
from gpurig.model.versions import short
from gpurig.resolve.judge import Judge
from gpurig.resolve.offers import wheel_offers
from gpurig.resolve.offers.common import for_targets
from gpurig.resolve.rank import WHEEL_PREFERRED_YEARS, best, is_installed, newness, years_behind

# A framework's builds on conda-forge. The caller owns the network, and answers with none where it is down.
AskChannel = Callable[[str], Sequence[Offer]]


def candidates(wish: Wish, device: Device, judge: Judge, ask_channel: AskChannel) -> list[Candidate]:
    question = judge.question
    route = "source" if wish.framework in question.request.build.wanted else question.request.route

    def judged(offers: Iterable[Offer], on: Device = device) -> list[Candidate]:
        return [judge(offer, wish) for offer in offers if is_wanted(offer, wish, on)]

    if question.only:
        own = (offer for offer in question.only if offer.package.name == wish.framework)
        return [_as_given(judge(offer, wish), device) for offer in own]
    if wish.wheel:
        offer = next(offer for offer in question.found if offer.package.name == wish.framework)
        return [_as_given(judge(offer, wish), device)]
    found: list[Candidate] = []
    if route in (None, "wheel"):
        gfx = tuple(sorted({gpu.arch for gpu in judge.gpus if gpu.arch})) if device == "rocm" else ()
        found += judged(wheel_offers(wish.framework, device, question.arch, gfx))
        found += judged(for_targets(offer, gfx) for offer in question.found)
        if device == "cpu" and wish.framework == "torch" and not wish.variant:
            found += _last_resort(judged, judge)
    if route == "conda" or (route is None and device != "rocm" and _conda_could_win(found, wish, device, judge)):
        found += judged(ask_channel(wish.framework))
    if route == "source" or (route is None and _source_could_win(found, wish, judge)):
        from gpurig.resolve.from_source import source_candidates

        found += source_candidates(wish, device, judge)
    return found


def _source_could_win(prebuilt: list[Candidate], wish: Wish, judge: Judge) -> bool:
    """Hours of compiling are no answer to an index that is down, or to an environment of the wrong kind."""
    question = judge.question
    if question.was_compiled(wish.framework):
        return True  # so that what was compiled last time stays
    if best(prebuilt):
        return False
    lasting = {key: why for key, why in question.ruled_out.items() if why.cause != "download-failed"}
    anew = Judge(replace(question, target=replace(question.target, kind=None), ruled_out=lasting), judge.gpus)
    return not any(anew(candidate.offer, wish).verdict != "fails" for candidate in prebuilt)


def _as_given(candidate: Candidate, device: Device) -> Candidate:
    """A wheel that was named is taken for the CPU whatever it is, but for a GPU only if it is for that vendor's."""
    built_for = device_of(candidate.offer.package.variant)
    if device in ("cpu", built_for):
        return candidate
    cause = "cpu-only-build" if built_for == "cpu" else "wrong-vendor-build"
    mismatch = Finding(cause, "error", f"It is a {built_for} build, and the GPU needs {device}.")
    return replace(candidate, verdict="fails", findings=(mismatch,))


def is_wanted(offer: Offer, wish: Wish, device: Device) -> bool:
    package = offer.package
    return (
        package.name == wish.framework
        and device_of(package.variant) == device
        and wish.variant in (None, package.variant)
        and is_version_wanted(package.version, wish)
    )


def is_version_wanted(version: str, wish: Wish) -> bool:
    # tensorflow-rocm 2.14.0.600 is a build of 2.14.0.
    rocm_build = re.fullmatch(r"\d+\.\d+\.\d+\.\d{3}", version)
    return admits(wish.specifier, version) or bool(rocm_build and admits(wish.specifier, short(version, 3)))


def _last_resort(judged: Callable[[Iterable[Offer], Device], list[Candidate]], judge: Judge) -> list[Candidate]:
    """PyPI's CUDA build also runs on a CPU. It counts once the CPU index is known to be down, or if it is there."""
    question = judge.question
    down, recorded = "pytorch" in question.ruled_out, question.target.record
    if not down and not (recorded and recorded.device == "cpu"):
        return []
    offers = (offer for offer in wheel_offers("torch", "cuda", question.arch) if offer.package.index == "pypi")
    found = [replace(candidate, last_resort=True) for candidate in judged(offers, "cuda")]
    return [candidate for candidate in found if down or is_installed(candidate, question.target)]


def _conda_could_win(wheels: list[Candidate], wish: Wish, device: Device, judge: Judge) -> bool:
    question = judge.question
    if question.arch != "x86_64":
        return False
    if (record := question.target.record) and any(package.index == "conda-forge" for package in record.packages):
        return True
    leader = best(wheels)
    flawless = leader and leader.verdict == "fits" and not leader.jit and not leader.replaces
    if leader and flawless and years_behind(leader, max(wheels, key=newness)) <= WHEEL_PREFERRED_YEARS:
        return False
    from gpurig.resolve.offers.conda import expected_offers

    # Judged as if the environment were new, so that a venv in the way is named as the reason.
    anew = Judge(replace(question, target=replace(question.target, kind=None)), judge.gpus)
    expected = [anew(offer, wish) for offer in expected_offers(wish.framework) if is_wanted(offer, wish, device)]
    winner = best(wheels + expected)
    return winner is not None and winner.offer.route == "conda"
