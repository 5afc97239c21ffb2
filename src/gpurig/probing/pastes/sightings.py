"""Helpers that the readers of GPU tools share."""

import re
from collections.abc import Hashable, Iterable, Iterator
from functools import lru_cache

from msgspec.structs import replace

from gpurig.model.machine import Gpu
from gpurig.probing.merge import Sighting, View
from gpurig.probing.spelling import gfx_target

ADDRESS = r"(?:[0-9A-Fa-f]{4,8}:)?[0-9A-Fa-f]{2}:[0-9A-Fa-f]{2}\.[0-7]"
GFX = r"gfx\d{1,2}\d[0-9a-f]\b"
MOST_GPUS = 256  # per run of a tool, and also the most runs: a monitoring log repeats itself for ever


def runs(rows: Iterable[tuple[Hashable, Sighting]]) -> Iterator[View]:
    """Rows keyed by index or address. A key that comes again starts another run of the tool."""
    found: list[dict[Hashable, Sighting]] = [{}]
    for key, sighting in rows:
        if key in found[-1]:
            found.append({})
        found[-1][key] = sighting
    distinct = dict.fromkeys(tuple(run.values())[:MOST_GPUS] for run in found if run)
    return (View(gpus=run) for run in list(distinct)[:MOST_GPUS])


def first(pattern: str, text: str) -> str | None:
    """The first group of the first match, in multi-line mode."""
    found = re.search(pattern, text, re.MULTILINE)
    return found[1] if found else None


def product(name: str | None) -> str | None:
    """A name without its vendor, or None for a placeholder."""
    words = " ".join((name or "").split()[:24])
    if re.fullmatch(r"(?i)|n/a|unknown.*|err!|0x\w+|device [0-9a-f]{4}|(?:nvidia )?graphics device", words):
        return None
    return re.sub(r"^(?:NVIDIA|AMD) (?=\w)", "", words)


def amd_sighting(name: str | None, reported_arch: str | None, text: str, gpu: Gpu) -> Sighting:
    """`text` is the whole paste: a target that it shows to be an override says nothing of the hardware."""
    unnamed = re.fullmatch(r"(?:Device |0x)([0-9a-f]{4})", (name or "").strip())
    gpu = replace(
        gpu, vendor="amd", name=product(name), pci_id=gpu.pci_id or (f"1002:{unnamed[1]}" if unnamed else None)
    )
    return Sighting(gpu, None if reported_arch in _overrides(text) else reported_arch)


@lru_cache(maxsize=1)
def _overrides(text: str) -> frozenset[str]:
    values = re.findall(r"""HSA_OVERRIDE_GFX_VERSION\w* ?[=:] ?["']?(\d\d?)\.(\d\d?)\.(\d\d?)""", text)
    return frozenset(gfx_target(*map(int, value)) for value in values)
