"""What the catalog knows of a GPU, by id or by product name: its architecture, its rough strength, and its drivers."""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from gpurig.catalog.chips import (
    Chip,
    borrowed_names,
    chips,
    devices,
    find_device,
    find_leading_chip,
    is_supported,
    maker_named,
    makers,
    vendor_of_pci_id,
)
from gpurig.catalog.load import Sourced, curated
from gpurig.core.machine import Gpu, Module
from gpurig.core.versions import number

T = TypeVar("T")

_UNLISTED_STRENGTH = 20.0  # a card that the catalog lacks is more often new than ancient
_INTEGRATED_SCALE = 1e-4  # below every discrete card, and still in order among themselves


class DriverSupport(Sourced, frozen=True, kw_only=True):
    first: str  # the oldest driver known to support it: a branch, or a release where that is known
    last: str | None = None  # the last branch; None while current drivers support it
    modules: tuple[Module, ...]


class _LaterChips(Sourced, frozen=True, kw_only=True):
    chips: tuple[str, ...]
    first: str


class _DriversFile(Struct, frozen=True, forbid_unknown_fields=True):
    generation: dict[str, DriverSupport]
    later: tuple[_LaterChips, ...]


def complete(gpu: Gpu, nvidia_driver: str | None = None) -> Gpu:
    """The GPU with its vendor, name, arch, integrated and computes filled in, where they are missing and beyond doubt.

    `nvidia_driver` is the version that runs this GPU; it settles a name that several generations share.
    """
    gpu = replace(gpu, vendor=_infer_vendor(gpu))
    if gpu.vendor and not is_supported(gpu.vendor):
        return gpu

    possible = _possible_chips(gpu)
    if nvidia_driver and len(possible) > 1 and _has_branched_driver(gpu):
        possible = [chip for chip in possible if not _is_dropped(chip, nvidia_driver)]
    if gpu.integrated is None:
        gpu = replace(gpu, integrated=_common_value(chip.integrated for chip in possible))
    gpu = replace(
        gpu,
        vendor=gpu.vendor or _common_value(chip.vendor for chip in possible),
        name=gpu.name or product_name(gpu.pci_id),
        arch=gpu.arch or _common_value(chip.arch for chip in possible),
    )
    if gpu.computes is None and _is_only_for_display(gpu, possible):
        return replace(gpu, computes=False)
    return gpu


def possible_arches(gpu: Gpu) -> list[str]:
    """The architectures of the chips that share this GPU's name. Empty where the catalog does not know it."""
    return sorted({chip.arch for chip in _possible_chips(gpu) if chip.arch}, key=number)


def product_name(pci_id: str | None, revision: str | None = None) -> str | None:
    """AMD gives several products one id, and tells them apart by the PCI revision ("c8")."""
    device = find_device(pci_id)
    if device is None:
        return None
    return device.by_revision.get(revision or "", device.name)


def strength(gpu: Gpu) -> float:
    """A model-estimated rank by machine-learning throughput, comparable across vendors. Not a benchmark."""
    gpu = complete(gpu)
    if not is_supported(gpu.vendor) or gpu.computes is False:
        return 0.0
    estimates = sorted(chip.strength for chip in _possible_chips(gpu)) or [_UNLISTED_STRENGTH]
    median = estimates[(len(estimates) - 1) // 2]
    if gpu.integrated:
        return median * _INTEGRATED_SCALE
    return median


def driver_support(gpu: Gpu) -> DriverSupport | None:
    """The driver branches that run this GPU. None where its generation is unknown or has no branches."""
    possible = [chip for chip in _possible_chips(gpu) if chip.generation in _load_drivers().generation]
    if not _common_value(chip.generation for chip in possible):
        return None
    return min(map(_chip_support, possible), key=lambda support: number(support.first))


def _infer_vendor(gpu: Gpu) -> str | None:
    if gpu.vendor:
        return gpu.vendor
    if gpu.pci_id:
        return vendor_of_pci_id(gpu.pci_id)
    for maker in makers():
        if gpu.arch and maker.arch_prefix and gpu.arch.startswith(maker.arch_prefix):
            return maker.name
    if vendor := vendor_in_name(gpu.name or ""):
        return vendor
    return next((maker.name for maker in makers() if gpu.driver in maker.drivers), None)


def _possible_chips(gpu: Gpu) -> list[Chip]:
    """By the best evidence that does not contradict a stated architecture: id, then name, then architecture."""
    device = find_device(gpu.pci_id)
    if device and gpu.arch in (None, device.chip.arch):
        return [device.chip]
    if gpu.name:
        named = [chip for chip in chips_named(gpu.name, gpu.vendor) if gpu.arch in (None, chip.arch)]
        if named:
            return named
    if gpu.arch:
        return [chip for chip in chips().values() if chip.arch == gpu.arch]
    own = [chip for chip in chips().values() if chip.vendor == gpu.vendor]
    if len(own) == 1:  # a maker whose chips are all alike to a build
        return own
    return []


def _is_only_for_display(gpu: Gpu, possible: list[Chip]) -> bool:
    if possible:
        return not any(chip.computes for chip in possible)
    maker = maker_named(gpu.vendor)
    if maker is None or not maker.mostly_display or gpu.arch or gpu.driver in maker.compute_drivers:
        return False
    return not (maker.compute_words and re.search(rf"(?i)\b(?:{maker.compute_words})\b", gpu.name or ""))


def _common_value(values: Iterable[T]) -> T | None:
    """None unless all are the same."""
    distinct = set(values)
    if len(distinct) != 1:
        return None
    return distinct.pop()


@cache
def _load_drivers() -> _DriversFile:
    return curated("gpu_drivers", _DriversFile)


def _has_branched_driver(gpu: Gpu) -> bool:
    return any(maker.branched_driver and gpu.driver == maker.branched_driver for maker in makers())


def _chip_support(chip: Chip) -> DriverSupport:
    support = _load_drivers().generation[chip.generation or ""]
    for row in _load_drivers().later:
        if chip.code in row.chips:
            return replace(support, first=row.first)
    return support


def _is_dropped(chip: Chip, driver_version: str) -> bool:
    if not chip.generation:
        return False
    last = _chip_support(chip).last
    # Branches are numbered in fives, and the 470 branch went on to releases such as 474.
    return last is not None and number(driver_version)[:1] >= (int(last) + 5,)


_BRANDS = r"nvidia|corporation|geforce|amd|ati|radeon|instinct|intel"
_NOISE = rf"\((?:tm|r)\)|\b(?:{_BRANDS}|graphics|series|gpu|with|design|generation|oem|rev\. \w)\b"
_LAPTOP = r"(?:\b(?:mobile|max-q|laptop|notebook)\b\s*)+"
_JOINED = r"\b(rtx|gtx|gt|rx)(?=\d)|(?<=\d)(?=(?:ti|xtx|xt|gre|super)\b)"
_ELLIPSIS = r"\s*(?:\.\.\.|…)$"
_LONGEST_NAME = 16  # words


class _Product(Struct, frozen=True):
    key: str  # " its words ", so that a substring test matches whole words
    chip: Chip
    borrowed: bool


@cache
def chips_named(name: str, vendor: str | None = None) -> frozenset[Chip]:
    """The chips of the products with this name. Empty for a name that the catalog does not know."""
    vendor = vendor or vendor_in_name(name)
    code, bracket, bracketed = name.partition("[")
    # Board makers use some of the code names too: a "Strix RX 580" is no Strix.
    if not re.search(r"(?i)\b(?:radeon|rx)", code) and not re.search(_ELLIPSIS, code):
        chip = find_leading_chip(name)
        if chip and vendor in (None, chip.vendor):
            return frozenset({chip})
    if bracket and (found := chips_named(bracketed.rstrip("]").replace("[", " "), vendor)):
        return found
    return _search_products(name, vendor)


def vendor_in_name(name: str) -> str | None:
    """The maker that a brand in a product's name points to."""
    for maker in makers():
        if maker.words and re.search(rf"(?i)\b(?:{maker.words})\b", name):
            return maker.name
    return None


def _search_products(name: str, vendor: str | None) -> frozenset[Chip]:
    products = [product for product in _products() if _may_be_meant(product.chip, vendor)]
    words = _split_words(re.sub(_ELLIPSIS, "", name))[:_LONGEST_NAME]
    if words and re.search(_ELLIPSIS, name):
        start = _key(words)
        if not name.rstrip(".…").endswith(" "):  # cut inside its last word
            start, words = start.rstrip(), words[:-1]
        if found := _chips_of([product for product in products if product.key.startswith(start)]):
            return found

    for key in _search_keys(words):
        if vendor is None and not _key(words).startswith(key):
            continue  # the words before the model number may be another maker's name
        containing = [product for product in products if key in product.key]
        exact = [product for product in containing if product.key == key]
        if found := _chips_of(exact or containing):
            if _generation_agrees(words, found):
                return found
            break
    return frozenset()


def _may_be_meant(chip: Chip, vendor: str | None) -> bool:
    """A bare model number such as A40 or 630 is never taken for one of a maker whose devices mostly drive screens."""
    if vendor:
        return chip.vendor == vendor
    maker = maker_named(chip.vendor)
    return not (maker and maker.mostly_display)


@cache
def _products() -> tuple[_Product, ...]:
    listed = [(name, row.chip, row.pci_id in borrowed_names()) for row in devices() for name in row.products]
    listed += [(name, chip, False) for chip in chips().values() for name in chip.products]
    return tuple(_Product(_key(_split_words(name)), chip, borrowed) for name, chip, borrowed in dict.fromkeys(listed))


def _split_words(name: str) -> list[str]:
    plain = re.sub(_LAPTOP, " laptop ", re.sub(_NOISE, " ", name.lower()))
    return re.findall(r"[a-z0-9]+", re.sub(_JOINED, r"\1 ", plain))


def _key(words: list[str]) -> str:
    return f" {' '.join(words)} "


def _chips_of(products: list[_Product]) -> frozenset[Chip]:
    """A board that borrows its name counts only where nothing else has that name."""
    genuine = [product for product in products if not product.borrowed]
    return frozenset(product.chip for product in genuine or products)


def _search_keys(words: list[str]) -> Iterator[str]:
    """The whole name, then ever shorter stretches of it that still hold its model number."""
    if len(words) > 1 or any(not word.isdigit() and word not in ("rx", "pro", "vega") for word in words):
        yield _key(words)
    model = next((at for at, word in enumerate(words) if re.search(r"\d", word) and not word.endswith("gb")), None)
    if model is None:
        words = [word for word in words if not word.endswith("gb")]
        if len(words) > 1 or words == ["vii"]:
            yield _key(words)
        return
    for length in range(len(words) - 1, 0, -1):
        for start in range(max(0, model - length + 1), min(model, len(words) - length) + 1):
            if length > 1 or not words[start].isdigit():  # a bare number names nothing
                yield _key(words[start : start + length])


def _generation_agrees(words: list[str], found: frozenset[Chip]) -> bool:
    """NVIDIA reuses model numbers: an "RTX PRO 6000 Rubin" is not the Blackwell one."""
    stated = {chip.generation for chip in chips().values() if chip.generation and chip.generation.lower() in words}
    return not stated or any(chip.generation in stated for chip in found)
