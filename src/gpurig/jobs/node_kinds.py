"""Sort a folder's machine files into kinds that get the same plan."""

from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from gpurig.jobs.machine import load_machine
from gpurig.model.errors import InputError
from gpurig.model.machine import Machine, Python
from gpurig.model.versions import number, short

MOST_FILES = 100_000


class Kind(Struct):
    machine: Machine
    names: list[str]  # the files' names without their ending


def kinds_in(folder: Path) -> list[Kind]:
    files = sorted(path for path in folder.iterdir() if path.is_file() and not path.name.startswith("."))
    if not 0 < len(files) <= MOST_FILES:
        raise InputError(
            f"{folder} holds {len(files)} files.", f"Give it one `gpurig probe --json` per node, up to {MOST_FILES:,}."
        )
    kinds: dict[Machine, Kind] = {}
    for path in files:
        machine = _essentials(load_machine([path]))
        kinds.setdefault(machine, Kind(machine, [])).names.append(path.stem)
    return list(kinds.values())


def _essentials(machine: Machine) -> Machine:
    """Without what differs between two nodes of one model."""
    return replace(
        machine,
        cpu=replace(machine.cpu, name=None, cores=None),
        gpus=machine.gpus
        and tuple(replace(gpu, uuid=None, pci_address=None, memory_bytes=None) for gpu in machine.gpus),
        memory_bytes=None,
        disk_free_bytes=None,
        pythons=machine.pythons and tuple(dict.fromkeys(Python(short(python.version)) for python in machine.pythons)),
    )


def weakest(lead: Machine, machines: Sequence[Machine]) -> Machine:
    """The lead with the oldest C libraries and the common CPU flags, so that its dependencies run on all."""
    floors = {
        name: min(filter(None, (getattr(machine.os, name) for machine in machines)), key=number, default=None)
        for name in ("glibc", "glibcxx", "cxxabi")
    }
    known = [machine.cpu.flags for machine in machines if machine.cpu.flags is not None]
    flags = tuple(flag for flag in known[0] if all(flag in other for other in known)) if known else None
    return replace(lead, os=replace(lead.os, **floors), cpu=replace(lead.cpu, flags=flags))
