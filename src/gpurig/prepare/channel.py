"""Choose with conda-forge's builds among the candidates, reading its listings only where one of them could win."""

from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from gpurig.catalog.packages import package_info
from gpurig.core.choice import Choice, Offer
from gpurig.core.errors import NetworkError
from gpurig.core.findings import Finding
from gpurig.core.sources import Sources
from gpurig.environments import conda
from gpurig.offers import conda as conda_offers
from gpurig.offers import members
from gpurig.resolve.choose import attempt_choice
from gpurig.resolve.requirements import Inputs


class Chosen(NamedTuple):
    choice: Choice
    inputs: Inputs  # with the listings that were read, so that the next choice does not read them again
    notes: tuple[Finding, ...] = ()


def choose_with_channel(inputs: Inputs, load_sources: Callable[[], Sources]) -> Chosen:
    """The best builds. `load_sources` is called only to read a listing: most choices need no settings."""
    notes: list[Finding] = []
    while True:
        attempt = attempt_choice(inputs)
        unlisted = attempt.unlisted | _list_members_in_want(inputs, attempt.choice)
        if not unlisted:
            return Chosen(attempt.choice, inputs, tuple(notes))
        sources, channel = load_sources(), dict(inputs.channel)
        for name in sorted(unlisted):
            try:
                channel[name] = _list_offers(name, inputs, sources)
            except NetworkError as error:
                summary = f"Whether conda-forge has a better build is unknown. {error}"
                notes.append(Finding("download-failed", "warning", summary, fix=error.fix))
                channel[name] = ()
        inputs = replace(inputs, channel=channel)


def _list_members_in_want(inputs: Inputs, choice: Choice) -> set[str]:
    """The members that have no wheel for the GPU in this choice, and that conda-forge may have."""
    request, record = inputs.request, inputs.target.record
    if inputs.target.kind == "venv" or request.route not in (None, "conda") or inputs.only:
        return set()
    served = {offer.package.name for offer in choice.offers if offer.route == "wheel"}
    served -= {name for candidate in choice.chosen for name in candidate.on_cpu}
    served -= {package_info(member.name).name for member in (record.stack if record else ()) if member.route == "conda"}
    names = inputs.stack.members.keys() - served - inputs.channel.keys() - set(request.build.wanted)
    return {name for name in names if members.has_conda_builds(name, choice.device, inputs.platform)}


def _list_offers(name: str, inputs: Inputs, sources: Sources) -> tuple[Offer, ...]:
    if name in inputs.stack.members:
        records = conda.list_conda_records(package_info(name).conda_names[:1], inputs.platform, sources)
        return members.conda_offers(name, records, inputs.platform)
    records = conda.list_conda_records(conda_offers.channel_names(name), inputs.platform, sources)
    return tuple(conda_offers.listed_offers(name, records, inputs.platform))
