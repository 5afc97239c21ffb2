"""GPU chips: their architecture, and the code names that tools print for them."""

import re
from functools import cache

from msgspec import Struct

from gpurig.catalog.load import curated
from gpurig.catalog.sourced import Sourced

PCI_VENDORS = {"10de": "nvidia", "1002": "amd", "8086": "intel"}


class _ChipRow(Struct, frozen=True, forbid_unknown_fields=True):
    strength: float
    aliases: tuple[str, ...] = ()
    ids: str = ""
    products: tuple[str, ...] = ()


class _Family(Sourced, frozen=True, kw_only=True):
    vendor: str
    arch: str
    generation: str | None = None
    integrated: bool = False
    chips: dict[str, _ChipRow]


class _Table(Struct, frozen=True, forbid_unknown_fields=True):
    borrowed_names: frozenset[str]
    family: tuple[_Family, ...]


class Chip(Struct, frozen=True, kw_only=True):
    code: str
    vendor: str
    arch: str
    generation: str | None
    integrated: bool
    strength: float
    aliases: tuple[str, ...]
    ids: tuple[str, ...]  # device ids beyond those of pci.ids
    products: tuple[str, ...]  # product names beyond those of pci.ids


@cache
def _table() -> _Table:
    return curated("gpu_chips", _Table)


def borrowed_names() -> frozenset[str]:
    """The PCI ids of boards whose name says nothing of their chip."""
    return _table().borrowed_names


@cache
def chips() -> dict[str, Chip]:
    return {
        code: Chip(
            code=code,
            vendor=family.vendor,
            arch=family.arch,
            generation=family.generation,
            integrated=family.integrated,
            strength=row.strength,
            aliases=row.aliases,
            ids=tuple(row.ids.split()),
            products=row.products,
        )
        for family in _table().family
        for code, row in family.chips.items()
    }


@cache
def _by_code_name() -> dict[str, Chip]:
    return {name.lower().replace(" ", ""): chip for chip in chips().values() for name in (chip.code, *chip.aliases)}


def chip_leading(name: str) -> Chip | None:
    """The chip whose code name starts a name in the style of pci.ids: "GA104M [...]", "Navi 21 GL-XL"."""
    known = _by_code_name()
    first, second, third, *_ = (*re.findall(r"[a-z0-9]+", name.lower()), "", "", "")
    if third in ("graphics", "mobile"):  # "Vega 10 Graphics" is an APU, not the chip Vega 10
        return None
    nvidia_code = re.match(r"[a-z]{2}\d{3}", first)  # without its suffix: GK110BGL
    return known.get(first + second) or known.get(first) or (known.get(nvidia_code[0]) if nvidia_code else None)
