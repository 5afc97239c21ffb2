"""clinfo: AMD's program of that name, and the one that distributions ship."""

import re
from collections.abc import Hashable, Iterator

from gpurig.catalog.gpu_names import chips_named, vendor_named
from gpurig.model.machine import Gpu, Machine, NvidiaDriver
from gpurig.probing import spelling
from gpurig.probing.merge import Sighting, View
from gpurig.probing.pastes.sightings import ADDRESS, GFX, amd_sighting, first, product, runs

_DEVICE = re.compile(r"(?m)^[ \t]*+(?=Device Name {2,}\S|Board name:|[+`]?-- Device #\d+:)")
_PLATFORM = re.compile(r"(?m)^ *(?:Platform Name|Platform #\d)")


def read(text: str) -> Iterator[View]:
    # The summary at the end names the devices again, and each platform lists the same cards in its own way.
    listed = re.sub(r"(?m)^NULL platform behavior(?:\n[ \t].*)*", "", text)
    for platform in _PLATFORM.split(listed):
        blocks = [block[:12_000] for block in _DEVICE.split(platform)[1:]]
        devices = ((at, block, _sighting(block, text)) for at, block in enumerate(blocks))
        rows: list[tuple[Hashable, Sighting]] = []
        for position, block, sighting in devices:
            if sighting is None:
                continue
            rows.append((sighting.gpu.pci_address or position, sighting))
            version = first(r"^ *Driver Version +(\d{3}\.\d+(?:\.\d+)?)$", block)
            if version and sighting.gpu.vendor == "nvidia":
                yield View(Machine(nvidia=NvidiaDriver(version=version)))
        yield from runs(rows)


def _sighting(block: str, text: str) -> Sighting | None:
    name = first(r"^[ \t]*(?:Device Name {2,}|Name:[ \t]+|[+`]?-- Device #\d+: )(.*)", block) or ""
    board = first(r"^[ \t]*(?:Device Board Name \(AMD\)|Board name:)[ \t]*(\S.*)", block)
    if re.search(r"(?i)ryzen|epyc|athlon|intel|pthread|\bcpu\b|llvmpipe|processor", name):
        return None
    if vendor_named(name) == "nvidia" or re.search(r"Device Vendor +NVIDIA", block):
        arch = spelling.gpu_arch(first(r"Compute Capability \(NV\) +(\S+)", block) or "")
        return Sighting(Gpu(vendor="nvidia", name=product(name), arch=arch, pci_address=_address(block)))
    if not (board or vendor_named(name) == "amd" or chips_named(name, "amd")):
        return None
    target = first(f"({GFX})", name)
    device = first(r"Device PCI-e ID \(AMD\) +0x([0-9a-f]{4})\b", block)
    gpu = Gpu(pci_id=f"1002:{device}" if device else None, pci_address=_address(block))
    # Old drivers name the chip ("Ellesmere"), which says more than a board name such as "AMD Radeon Graphics".
    telling = board if board and (target or chips_named(board, "amd") or not name) else name
    return amd_sighting(None if re.match(GFX, telling) else telling, target, text, gpu)


def _address(block: str) -> str | None:
    if found := re.search(r"PCI\[ B#(-?\d{1,3}), D#(\d\d?), F#(\d) \]", block):
        return spelling.located_at(int(found[1]) % 256 << 8 | int(found[2]) << 3 | int(found[3]))
    return spelling.pci_address(first(rf"Device (?:Topology|PCI bus info) \(\w+\) +PCI-E, ({ADDRESS})", block) or "")
