"""Which drivers and ROCm releases exist for which distribution."""

from functools import cache

from msgspec import Struct

from gpurig.catalog.load import curated
from gpurig.catalog.rocm import GfxRow
from gpurig.catalog.sourced import Sourced
from gpurig.model.machine import Module, Os
from gpurig.model.versions import within


class Base(Struct, frozen=True):
    """The distribution whose packages a system takes."""

    family: str  # "ubuntu", "debian", "rhel", "fedora" or "suse"
    version: str


class Branch(Struct, frozen=True):
    branch: str
    modules: tuple[Module, ...]


class RocmRelease(Struct, frozen=True):
    version: str
    driver: str
    ubuntu: str = ""
    debian: str = ""
    rhel: str = ""
    suse: str = ""
    fedora: str = ""

    def exists_for(self, base: Base) -> bool:
        return within(base.version, getattr(self, base.family))


class InboxKernel(GfxRow, frozen=True, kw_only=True):
    kernel: str
    advisory: bool = False


class _Origin(Sourced, frozen=True, kw_only=True):
    family: str
    versions: str
    origin: str
    branches: str


class _Codenames(Sourced, frozen=True, kw_only=True):
    ubuntu: dict[str, str]
    debian: dict[str, str]


class _Branches(Sourced, frozen=True, kw_only=True):
    rows: tuple[Branch, ...]


class _Rocm(Sourced, frozen=True, kw_only=True):
    rows: tuple[RocmRelease, ...]


class _Tables(Struct):
    codenames: _Codenames
    branches: _Branches
    nvidia: tuple[_Origin, ...]
    rocm: _Rocm
    inbox: tuple[InboxKernel, ...]


@cache
def _tables() -> _Tables:
    return curated("systems", _Tables)


@cache
def base_of(os: Os) -> Base | None:
    """None where the distribution is unknown, or gpurig has no recipes for it."""
    for family, names in (("ubuntu", _tables().codenames.ubuntu), ("debian", _tables().codenames.debian)):
        if version := names.get(os.codename or "") or (os.version if os.id == family else None):
            return Base(family, version)
    kin = {os.id, *os.like}
    if not os.version:
        return None
    if os.id == "fedora":
        return Base("fedora", os.version)
    if (kin & {"rhel", "centos"} or os.id == "ol") and within(os.version, "7..10"):
        return Base("rhel", os.version)
    if kin & {"suse", "sles", "opensuse", "opensuse-leap"} and within(os.version, "15..16"):
        return Base("suse", os.version)
    return None


@cache
def nvidia_branches(os: Os) -> tuple[tuple[Branch, str | None], ...]:
    """Each branch to be had here with its origin, best first. Where that is unknown, all, without an origin."""
    base, branches = base_of(os), _tables().branches.rows
    rows = [
        row for row in _tables().nvidia if base and row.family == base.family and within(base.version, row.versions)
    ]
    known = tuple((branch, row.origin) for row in rows for branch in branches if branch.branch in row.branches.split())
    return known or tuple((branch, None) for branch in branches)


def rocm_releases() -> tuple[RocmRelease, ...]:
    """Oldest first."""
    return _tables().rocm.rows


def inbox_kernel(arch: str) -> InboxKernel | None:
    return next((row for row in _tables().inbox if row.applies(arch, None)), None)
