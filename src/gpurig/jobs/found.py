"""Offers from beyond the catalog: the user's own wheels, and releases newer than it."""

from collections.abc import Callable, Iterator

from gpurig.binary.metadata import Package as Contents
from gpurig.catalog.projects import framework_of, parent_of
from gpurig.jobs.check.read import read_link
from gpurig.jobs.newer_offers import NewerOffers
from gpurig.model.environment import canonical
from gpurig.model.errors import InputError
from gpurig.model.findings import Finding
from gpurig.model.offer import Offer
from gpurig.model.rows import IndexFile
from gpurig.model.sources import Sources
from gpurig.net.credentials import withhold
from gpurig.net.simple import Link, flat_files, link_to
from gpurig.resolve.offers.local import LocalWheel, local_offers
from gpurig.resolve.question import Question

Say = Callable[[str], None]


def found_offers(
    question: Question, sources: Sources, notes: list[Finding], say: Say, *, refresh: bool
) -> tuple[Offer, ...]:
    offers = list(local_offers(list(_local_wheels(question, sources, notes, say)), question.arch))
    has_amd = question.request.device == "rocm" or any(gpu.vendor == "amd" for gpu in question.machine.gpus or ())
    for wish in question.wishes.frameworks if refresh else ():
        say(f"Looking for newer releases of {wish.framework}")
        offers += NewerOffers(question.arch, sources, notes, has_amd=has_amd).of(wish.framework)
    return tuple(offers)


def _local_wheels(question: Question, sources: Sources, notes: list[Finding], say: Say) -> Iterator[LocalWheel]:
    for wish in question.wishes.frameworks:
        if wish.wheel:
            link = link_to(wish.wheel)
            yield _wheel(link, read_link(link, sources, say), withhold(wish.wheel, sources))
    wanted = {wish.framework for wish in question.wishes.frameworks}
    for link in (link for place in question.request.find_links for link in flat_files(place, sources)):
        name = canonical(link.filename.partition("-")[0])
        if (
            link.filename.endswith(".whl")
            and (framework_of(name) or parent_of(name)) in wanted
            and not _is_pypis(name, link)
        ):
            try:
                url = link.url + (f"#sha256={link.sha256}" if link.sha256 else "")
                yield _wheel(link, read_link(link, sources, say), withhold(url, sources))
            except InputError as error:
                notes.append(Finding("bad-input", "warning", f"{link.filename} is passed over: {error}"))


def _wheel(link: Link, contents: Contents, url: str) -> LocalWheel:
    row = IndexFile(
        filename=link.filename,
        version=contents.version,
        size=contents.size,
        requires=contents.requires,
        needs=contents.needs,
    )
    return LocalWheel(canonical(contents.name), url, row)


def _is_pypis(name: str, link: Link) -> bool:
    """A file that was only downloaded by hand is in the catalog already."""
    from gpurig.catalog.load import measured
    from gpurig.net.download import file_sha256
    from gpurig.net.http import local_path

    row = next((file for file in measured(name).files if file.filename == link.filename), None)
    path = local_path(link.url)
    return row is not None and row.sha256 == (link.sha256 or (file_sha256(path) if path else None))
