"""The source route of one framework: per release, the toolkit with which it fits best."""

from msgspec.structs import replace

from gpurig.model.choice import Candidate
from gpurig.model.needs import Device
from gpurig.model.request import Wish
from gpurig.model.specifiers import admits
from gpurig.resolve.judge import Judge
from gpurig.resolve.offers.source import buildable, source_offers
from gpurig.resolve.question import Question
from gpurig.resolve.rank import is_installed
from gpurig.resolve.targets import arches, rebuilt_targets

_ORDER = ("fits", "unknown", "fails")


def source_candidates(wish: Wish, device: Device, judge: Judge) -> list[Candidate]:
    """None for a GPU whose architecture is unknown: a build is for named targets only."""
    if judge.question.arch != "x86_64" or not all(gpu.arch for gpu in judge.gpus):
        return []
    found = []
    for release in buildable(wish.framework):
        if admits(wish.specifier, release.version):
            offers = source_offers(wish.framework, release, device, arches(judge.gpus))
            judged = [judge(offer, wish) for offer in offers if wish.variant in (None, offer.package.variant)]
            kept = [judge(replace(c.offer, in_place=True), wish) for c in judged if _is_kept(c, wish, judge.question)]
            found += kept or ([min(judged, key=_cost)] if judged else [])
    return found


def _is_kept(candidate: Candidate, wish: Wish, question: Question) -> bool:
    """What was compiled for this environment stays, unless a build is asked for in so many words."""
    request = question.request
    asked = request.route == "source" or wish.framework in request.build.wanted
    return not asked and question.was_compiled(wish.framework) and is_installed(candidate, question.target)


def _cost(candidate: Candidate) -> tuple[object, ...]:
    """Ties go to the recipe's own order."""
    errors = sum(finding.severity == "error" for finding in candidate.findings)
    needs = next(iter(candidate.offer.needs.values()))
    return (
        _ORDER.index(candidate.verdict),
        errors,
        bool(candidate.replaces),
        candidate.override is not None,
        bool(rebuilt_targets(needs)),
    )
