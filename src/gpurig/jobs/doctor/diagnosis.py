"""What the doctor is asked to examine, and what it answers."""

from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from gpurig.model.findings import Report
from gpurig.model.verification import DeviceResult


class Subject(Struct, frozen=True, kw_only=True):
    """What to examine, as the options of those names give it."""

    env: str | Path | None = None
    machine_files: Sequence[Path] = ()
    root: Path | None = None
    timeout: float | None = None

    @property
    def foreign(self) -> bool:
        return bool(self.machine_files or self.root)


class Diagnosis(Report, frozen=True, kw_only=True):
    environment: str | None = None
    examined: tuple[str, ...] = ()  # the layers, from the bottom
    results: tuple[DeviceResult, ...] = ()
    debug_log: tuple[str, ...] = ()  # the runtime's own, where it saw no GPU
    fixable: bool = False  # --fix has something to do
    journals: tuple[str, ...] = ()  # the runs in `gpurig history` that --fix made
    report: tuple[str, ...] = ()  # the files that --report wrote
