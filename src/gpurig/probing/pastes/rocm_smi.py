"""rocm-smi and amd-smi: their tables, field lists, CSV and JSON. All of these number the GPUs alike."""

import re
from collections import defaultdict
from collections.abc import Iterator

from gpurig.catalog.chips import chips
from gpurig.catalog.gpu_ids import device
from gpurig.catalog.gpu_names import chips_named
from gpurig.model.machine import Gpu
from gpurig.probing import spelling
from gpurig.probing.merge import Sighting, View
from gpurig.probing.pastes.sightings import ADDRESS, GFX, amd_sighting, first, product, runs

Fields = Iterator[tuple[str, str, str]]  # a GPU's number, a field, its value

_ID_FIELDS = ("device id", "gpu id", "did")
_NAME_FIELDS = ("market name", "card series", "device name", "shown name")
_BANNER = re.compile(r"ROCm System Management Interface|Concise (?:Hardware )?Info|^ *(?:GPU|Device) .*\bSCLK\b")
_ROW = re.compile(r" *(\d{1,3})[ \t]+(?=.*(?:\d\.\d ?°?[cC]|\dM[hH]z|0x[0-9a-f]{4}|:[0-9A-Fa-f]{2}\.\d))(.*)")


def read(text: str) -> Iterator[View]:
    for fields in ([*_tables(text), *_bracketed(text), *_csv(text)], _nested(text), _overview(text)):
        gpus: dict[int, dict[str, str]] = defaultdict(dict)
        for index, key, value in fields:
            if value.strip() not in ("", "N/A"):
                gpus[int(index)].setdefault(key.strip().lower().replace("_", " "), value.strip())
        yield from runs((index, _sighting(gpus[index], text)) for index in sorted(gpus))


def _tables(text: str) -> Fields:
    inside, index = False, ""
    for line in text.split("\n"):
        closing = "End of ROCm SMI" in line or (index and line.lstrip().startswith("="))
        inside = bool(_BANNER.search(line)) or (inside and not closing)
        if inside and (row := _ROW.match(line)):
            index = row[1]
            yield index, "row", row[2]
            yield index, "did", first(r"^(?:\d+ +0x|(?=[0-9a-f]{4} ))([0-9a-f]{4})\b", row[2]) or ""
            yield index, "card model", first(r"^\[(0x[0-9a-f]{4}) :", row[2]) or ""
            yield index, "pci bus", first(f"({ADDRESS})", row[2]) or ""
            yield index, "gfx version", first(f"({GFX})", row[2]) or ""
        elif index and (name := first(r"^ {4,}(\w.{1,19})$", line)):  # ROCm 6.0 has 20 letters of it on a second line
            yield index, "shown name", name + "..." * (len(name) == 20 and "[" not in name)
        else:
            index = ""


def _bracketed(text: str) -> Fields:
    yield from re.findall(r"(?m)^ *GPU\[(\d{1,3})\][ \t]*: ([^:\n]+):(.*)", text)


def _csv(text: str) -> Fields:
    for header, rows in re.findall(r"(?m)^device,(.*)((?:\ncard\d{1,3},.*)+)", text):
        for index, row in re.findall(r"card(\d+),(.*)", rows):
            yield from ((index, key, value) for key, value in zip(header.split(","), row.split(","), strict=False))


def _nested(text: str) -> Fields:
    """amd-smi's "GPU: 0" with its fields below, and either tool's JSON."""
    parts = re.split(r'(?m)(?:^ *GPU: |"gpu": ?|"card)(\d{1,3})(?:$|[,"])', text)
    for index, block in zip(parts[1::2], parts[2::2], strict=True):
        fields = re.findall(r'(?m)^ *([A-Z_]+): (.*)$|"([\w ]+)": ?"([^"\n]*)"', block[:20_000])
        pairs = [(key or quoted_key, value or quoted) for key, value, quoted_key, quoted in fields]
        if any(
            re.fullmatch(r"(?i)market_name|device[ _]id|bdf|card series|gpu id|gfx_activity", key) for key, _ in pairs
        ):
            yield from ((index, key, value) for key, value in pairs)


def _overview(text: str) -> Fields:
    """The table that a bare `amd-smi` prints."""
    if "GPU-Name" not in text:
        return
    for address, name, index in re.findall(rf"\| ({ADDRESS}) +([^|\n]{{1,40}})\|.*\n *\| +(\d{{1,3}}) ", text):
        yield index, "bdf", address
        yield index, "shown name", re.sub(r"^\.\.\.\S* ", "", name)


def _sighting(fields: dict[str, str], text: str) -> Sighting:
    def pci_ids(keys: tuple[str, ...]) -> list[str]:
        ids = (first(r"^(?:0x)?([0-9a-f]{4})$", fields.get(key, "").lower()) for key in keys)
        return [f"1002:{found}" for found in ids if found]

    # "Card model" is the device id in some releases and the board maker's id in others, so it comes last.
    names = [fields[key] for key in _NAME_FIELDS if product(fields.get(key))]
    telling = any(chips_named(name, "amd") for name in names)
    guessed = [each for each in pci_ids(_NAME_FIELDS if telling else (*_NAME_FIELDS, "card model")) if device(each)]
    pci_id = next(iter(pci_ids(_ID_FIELDS) + guessed), None)
    # Some releases misprint the target ("gfx9010" for gfx90a), so only one that exists is believed.
    target = fields.get("gfx version") or fields.get("target graphics version")
    known = target if any(chip.arch == target for chip in chips().values()) else None
    address = spelling.pci_address(fields.get("pci bus") or fields.get("bdf") or "")
    return amd_sighting(next(iter(names), None), known, text, Gpu(pci_id=pci_id, pci_address=address, driver="amdgpu"))
