"""A source's packages, sorted by how a clone gets each: afresh with the framework, from conda-forge, or by pip."""

import re

from msgspec.structs import replace

from gpurig.catalog.known import matches
from gpurig.catalog.projects import framework_of, parent_of, projects
from gpurig.jobs.clone import conda_side, pip_side
from gpurig.jobs.clone.source import Source
from gpurig.model.environment import canonical
from gpurig.model.request import Request
from gpurig.model.sources import Sources
from gpurig.model.specifiers import split

# The new Python brings its own.
_PYTHONS_OWN = ("python", "python-abi", "pip", "pkg-resources")


class Packages:
    """Each table maps a name to its pin."""

    def __init__(self, source: Source, arch: str, sources: Sources) -> None:
        self.source = source
        self.afresh: dict[str, str] = {}
        self.conda: dict[str, str] = {}
        self.pip: dict[str, str] = {}
        self._unpinned: dict[str, str] = {}  # pip's requirements with their extras and markers
        for name, pin in (source.conda or {}).items():
            self._table(name, self.conda)[name] = pin
        for text in source.pip.specs:
            name, pin, _ = (text, "", "") if "://" in text.partition("@")[0] else split(text)
            self._table(name, self.pip)[name] = pin
            self._unpinned[name] = re.sub(r"(?<=[\w\]])\s*\(?[<>=!~][^;]*", "", text, count=1) if pin else text
        self.on_channel = conda_side.listing(list(self.conda), arch, sources)
        for name in sorted(conda_side.needing_a_framework(self.on_channel)):
            self.pip.setdefault(canonical(name), re.sub(r"^(?=\d)", "==", self.conda.pop(name)))
        self.on_index = pip_side.listed_files(
            [name for name in self.pip if "://" not in self._unpinned.get(name, "")], sources
        )
        self.unlisted = {name: self.pip.pop(name) for name, files in self.on_index.items() if not files}

    def _table(self, name: str, otherwise: dict[str, str]) -> dict[str, str]:
        name = canonical(name)
        if name in _PYTHONS_OWN:
            return {}
        return self.afresh if framework_of(name) or parent_of(name) or matches(name, projects().stack) else otherwise

    def request(self, options: Request) -> Request:
        """Without any pin: the planner chooses the framework, and the pins that can stay are added afterwards."""
        named = (framework_of(name.removesuffix("-base")) or name for name in map(canonical, self.afresh))
        frameworks = dict.fromkeys(name for name in named if framework_of(name) or parent_of(name))
        own = self.source.pip
        return replace(
            options,
            specs=(*frameworks, *(self._unpinned.get(name, name) for name in self.pip)) or ("pip",),
            python=options.python or self.source.python,
            find_links=options.find_links + own.find_links,
            blas=options.blas or self.source.blas,
            index=own.index,
            indexes=own.indexes,
        )
