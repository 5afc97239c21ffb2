"""The generated table of PCI ids. A lookup searches its text, so that a probe parses one row and not a thousand."""

from collections.abc import Iterator
from functools import cache

from msgspec import Struct

from gpurig.catalog.chips import Chip, chips
from gpurig.catalog.load import DATA


class Device(Struct, frozen=True):
    pci_id: str
    chip: Chip
    name: str  # covers every product with this id
    products: tuple[str, ...]
    by_revision: dict[str, str]


@cache
def _text() -> str:
    return (DATA / "gpu_ids.tsv").read_text(encoding="utf-8")


def _parse(line: str) -> Device:
    pci_id, chip, name, products, revisions, *_ = (*line.split("\t"), "", "")
    by_revision = {entry[:2]: entry[3:] for entry in revisions.split("|") if entry}
    return Device(pci_id, chips()[chip], name, tuple(filter(None, products.split("|"))), by_revision)


def device(pci_id: str | None) -> Device | None:
    start = _text().find(f"\n{pci_id}\t") + 1 if pci_id else 0
    return _parse(_text()[start : _text().index("\n", start)]) if start else None


def devices() -> Iterator[Device]:
    return (_parse(line) for line in _text().splitlines() if not line.startswith("#"))
