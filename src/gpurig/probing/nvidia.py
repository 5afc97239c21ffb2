"""NVIDIA's kernel driver, as it describes itself under /proc and /sys."""

import re

from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from gpurig.host.files import Files, Miss
from gpurig.model.machine import Module, NvidiaDriver
from gpurig.probing.cards import Card

_GPUS = "/proc/driver/nvidia/gpus"
_BANNER = re.compile(r"NVRM version: NVIDIA UNIX (Open )?.{0,60}?\s(\d{3}\.\d+(?:\.\d+)?)")


def parse_banner(text: str) -> NvidiaDriver | None:
    """The first line of /proc/driver/nvidia/version."""
    found = _BANNER.search(text)
    return NvidiaDriver(version=found[2], module="open" if found[1] else "proprietary") if found else None


def loaded_driver(files: Files) -> NvidiaDriver | UnsetType | None:
    if driver := parse_banner(files.text("/proc/driver/nvidia/version") or ""):
        return driver
    if files.exists("/sys/module/nvidia"):
        taint = files.text("/sys/module/nvidia/taint")
        module: Module | None = None if isinstance(taint, Miss) else "proprietary" if "P" in taint else "open"
        return NvidiaDriver(version=files.text("/sys/module/nvidia/version") or None, module=module)
    return None if files.names("/sys/module") else UNSET


def with_details(files: Files, card: Card) -> Card:
    """Adds the name, the UUID and the device node."""
    if card.gpu.driver != "nvidia":
        return card
    text = files.text(f"{_GPUS}/{card.gpu.pci_address}/information") or ""
    fields = dict(re.findall(r"(?m)^([\w ]+):\s+(\S.*)$", text))
    name, uuid, minor = fields.get("Model", "Unknown"), fields.get("GPU UUID", "?"), fields.get("Device Minor", "")
    gpu = replace(
        card.gpu,
        name=card.gpu.name if name == "Unknown" or "Graphics Device" in name else name.removeprefix("NVIDIA "),
        uuid=None if "?" in uuid else uuid,  # question marks until something has opened the GPU
    )
    # NVIDIA's container runtime lists only the GPUs that it passed in.
    barred = not text and bool(files.names(_GPUS)) and files.exists(f"{_GPUS}/{gpu.pci_address}") is False
    return Card(gpu, ("/dev/nvidiactl", *([f"/dev/nvidia{minor}"] if minor.isdecimal() else [])), barred)
