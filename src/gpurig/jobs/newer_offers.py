"""Offers for the releases that the live indexes have and the catalog does not."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial

from gpurig.catalog.files import Release, group, releases
from gpurig.catalog.frameworks import tensorflow_rocm, torch_index, torch_indexes, torch_releases
from gpurig.catalog.known import matches
from gpurig.catalog.projects import projects
from gpurig.jobs.refresh import measured_rows, newer_rows
from gpurig.model.errors import NetworkError
from gpurig.model.findings import Finding
from gpurig.model.offer import Offer
from gpurig.model.rows import IndexFile
from gpurig.model.sources import Sources
from gpurig.model.variants import local_variant, toolkit_of
from gpurig.model.versions import number
from gpurig.net.http import get
from gpurig.resolve.offers import jax, tensorflow, torch

# AMD's indexes hold several ROCm releases side by side, told apart by this label.
_AMD_VERSION = re.compile(r"([\d.]+)\+(rocm\d+\.\d+\.\d+)")


class NewerOffers:
    def __init__(self, arch: str, sources: Sources, notes: list[Finding], *, has_amd: bool) -> None:
        self.arch, self.sources, self.notes = arch, sources, notes
        self.asks_amd = has_amd and arch == "x86_64"

    def of(self, framework: str) -> list[Offer]:
        if framework == "torch":
            return [*self._torch(None, "pypi"), *self._pytorchs_torch(), *(self._amds_torch() if self.asks_amd else ())]
        if framework == "tensorflow":
            return [*self._tensorflow(), *(self._amds_tensorflow() if self.asks_amd else ())]
        return [offer for device in ("cpu", "cuda", "rocm") for offer in jax.offers(device, self.arch, (), self._newer)]

    def _newer(self, project: str, arch: str = "", *, index: str | None = None) -> dict[str, Release]:
        known = list(releases(project, self.arch))
        return self._read(partial(newer_rows, project, index or self.sources.index, known, self.sources))

    def _on_amds(self, project: str, url: str, is_wanted: Callable[[str], bool]) -> dict[str, Release]:
        return self._read(partial(measured_rows, project, self.sources.mirrored(url), is_wanted, self.sources))

    def _read(self, rows: Callable[[], Iterable[IndexFile]]) -> dict[str, Release]:
        try:
            return group(rows(), self.arch)
        except NetworkError as error:
            self._note(error)
            return {}

    def _note(self, error: NetworkError) -> None:
        self.notes.append(Finding("download-failed", "warning", f"Newer releases are unknown: {error}", fix=error.fix))

    def _torch(self, index: str | None, origin: str, variant: str | None = None) -> Iterator[Offer]:
        newer = self._newer("torch", index=index)
        names = projects().framework["torch"].companions if newer else ()
        companions = {name: releases(name, self.arch) | self._newer(name, index=index) for name in names}
        return (torch.measured_offer(release, origin, variant, self.arch, companions) for release in newer.values())

    def _pytorchs_torch(self) -> Iterator[Offer]:
        """The variants of the last releases, and those that the index's front page adds."""
        variants = {
            "cpu",
            *(variant for row in list(torch_releases().values())[-4:] for variant in row.pytorch.split()),
        }
        front = self.sources.mirrored(torch_index("pytorch", "cpu").url.format(variant=""))
        try:
            with get(front, self.sources, timeout=5) as page:
                text = page.body(1 << 22).decode(errors="replace")
            variants.update(re.findall(r'href="(?:[^"]*/)?(cu1[3-9]\d|rocm[1-9]\d\.\d+)/?"', text))
        except NetworkError as error:
            if not getattr(error, "status", 0):
                self._note(error)
                return
        for variant in sorted(variants):
            url = self.sources.mirrored(torch_index("pytorch", variant).url.format(variant=variant))
            yield from self._torch(url, "pytorch", variant)

    def _amds_torch(self) -> Iterator[Offer]:
        for row in torch_indexes("amd"):
            builds = ((each.version, variant) for each in torch_releases().values() for variant in each.amd.split())
            known = [build for build in builds if matches(build[1], row.variants)]
            labelled = cache(partial(self._companions, row.url))
            for release in self._on_amds("torch", row.url, partial(_is_newer, known, row.variants)).values():
                companions = labelled(release.version.partition("+")[2])
                yield torch.measured_offer(release, "amd", local_variant(release.version), self.arch, companions)

    def _companions(self, url: str, label: str) -> torch.Listed:
        return {name: self._labelled(name, url, label) for name in projects().framework["torch"].companions}

    def _labelled(self, project: str, url: str, label: str) -> dict[str, Release]:
        found = self._on_amds(project, url, lambda version: version.endswith(f"+{label}"))
        return {version.partition("+")[0]: release for version, release in found.items()}

    def _tensorflow(self) -> Iterator[Offer]:
        names = {"tensorflow": "cu", "tensorflow-cpu": "cpu"} if self.arch == "x86_64" else {"tensorflow": "cpu"}
        for name, variant in names.items():
            yield from (tensorflow.pypi_offer(name, each, variant, self.arch) for each in self._newer(name).values())

    def _amds_tensorflow(self) -> Iterator[Offer]:
        for row in tensorflow_rocm():
            if row.url and row.local_version:
                known = [(version, f"rocm{rocm}") for rocm, found in row.versions.items() for version in found.split()]
                series = " ".join(f"{variant.partition('.')[0]}.*" for _, variant in known)
                for release in self._on_amds("tensorflow-rocm", row.url, partial(_is_newer, known, series)).values():
                    rocm = toolkit_of(local_variant(release.version) or "") or ""
                    yield tensorflow.measured_amd_offer(row, rocm, release)


def _is_newer(known: list[tuple[str, str]], series: str, version: str) -> bool:
    """Than every known build, in its release or in its ROCm. Of another series of ROCm the catalog knows nothing."""
    found = _AMD_VERSION.fullmatch(version)
    if not found or not matches(variant := local_variant(version) or "", series):
        return False
    return all(number(found[1]) > number(each) for each, _ in known) or all(
        number(variant) > number(each) for _, each in known
    )
