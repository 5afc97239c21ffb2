"""Offers from beyond the catalog: the user's own wheels, and releases newer than it."""

from collections.abc import Callable, Iterator

from gpurig.binary.metadata import Package as Contents
from gpurig.catalog.files import Release, group, releases
from gpurig.catalog.frameworks import torch_index, torch_releases
from gpurig.catalog.projects import framework_of, parent_of, projects
from gpurig.jobs.check.read import read_link
from gpurig.jobs.refresh import newer_rows
from gpurig.model.environment import canonical
from gpurig.model.errors import InputError, NetworkError
from gpurig.model.findings import Finding
from gpurig.model.offer import Offer
from gpurig.model.rows import IndexFile
from gpurig.model.sources import Sources
from gpurig.net.credentials import withhold
from gpurig.net.simple import Link, flat_files, link_to
from gpurig.resolve.offers import jax, tensorflow, torch
from gpurig.resolve.offers.local import LocalWheel, local_offers
from gpurig.resolve.question import Question

Say = Callable[[str], None]


def found_offers(
    question: Question, sources: Sources, notes: list[Finding], say: Say, *, refresh: bool
) -> tuple[Offer, ...]:
    offers = list(local_offers(list(_local_wheels(question, sources, notes, say)), question.arch))
    for wish in question.wishes.frameworks if refresh else ():
        say(f"Looking for newer releases of {wish.framework}")
        offers += _Refresher(question.arch, sources, notes).offers(wish.framework)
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


class _Refresher:
    def __init__(self, arch: str, sources: Sources, notes: list[Finding]) -> None:
        self.arch, self.sources, self.notes = arch, sources, notes

    def offers(self, framework: str) -> list[Offer]:
        if framework == "torch":
            return [*self._torch(None, "pypi"), *self._vendor_torch()]
        if framework == "tensorflow":
            names = (
                (("tensorflow", "cu"), ("tensorflow-cpu", "cpu")) if self.arch == "x86_64" else (("tensorflow", "cpu"),)
            )
            return [
                tensorflow.pypi_offer(name, r, variant, self.arch)
                for name, variant in names
                for r in self._newer(name).values()
            ]
        return [offer for device in ("cpu", "cuda", "rocm") for offer in jax.offers(device, self.arch, (), self._newer)]

    def _newer(self, project: str, arch: str = "", *, index: str | None = None) -> dict[str, Release]:
        try:
            rows = newer_rows(project, index or self.sources.index, list(releases(project, self.arch)), self.sources)
        except NetworkError as error:
            self.notes.append(
                Finding("download-failed", "warning", f"Newer releases are unknown: {error}", fix=error.fix)
            )
            return {}
        return group(rows, self.arch)

    def _torch(self, index: str | None, origin: str, variant: str | None = None) -> Iterator[Offer]:
        newer = self._newer("torch", index=index)
        names = projects().framework["torch"].companions if newer else ()
        companions = {name: releases(name, self.arch) | self._newer(name, index=index) for name in names}
        return (torch.measured_offer(release, origin, variant, self.arch, companions) for release in newer.values())

    def _vendor_torch(self) -> Iterator[Offer]:
        """The variants of the last releases, and those that the index's front page adds."""
        import re

        from gpurig.net.http import get

        variants = {
            "cpu",
            *(variant for row in list(torch_releases().values())[-4:] for variant in row.pytorch.split()),
        }
        try:
            with get(
                self.sources.mirrored(torch_index("pytorch", "cpu").url.format(variant="")), self.sources, timeout=5
            ) as page:
                linked = re.findall(
                    r'href="(?:[^"]*/)?(cu1[3-9]\d|rocm[1-9]\d\.\d+)/?"', page.body(1 << 22).decode(errors="replace")
                )
        except NetworkError as error:
            if not getattr(error, "status", 0):
                self.notes.append(
                    Finding("download-failed", "warning", f"Newer releases are unknown: {error}", fix=error.fix)
                )
                return
            linked = []
        for variant in sorted(variants | set(linked)):
            yield from self._torch(
                self.sources.mirrored(torch_index("pytorch", variant).url.format(variant=variant)), "pytorch", variant
            )
