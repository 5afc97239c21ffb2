"""A disk so full that the next install, kernel cache or module build fails."""

import os
from collections.abc import Iterator
from contextlib import suppress

from gpurig.diagnose.doctor.patient import Patient
from gpurig.diagnose.doctor.problem import Problem
from gpurig.model.wording import size

_NEARLY_NOTHING = 50_000_000


def check(patient: Patient) -> Iterator[Problem]:
    for place, free in _free_bytes(patient).items():
        if free < _NEARLY_NOTHING:
            yield Problem("disk-full", "warning", f"The disk of {place} has {size(free)} free.")


def _free_bytes(patient: Patient) -> dict[str, int]:
    if not patient.live:
        described = patient.machine.disk_free_bytes
        return {} if described is None else {"the working folder": described}
    places = [str(patient.environment.path)] if patient.environment else []
    places += [os.environ.get("TMPDIR") or "/tmp", os.environ.get("HOME") or "/"]
    found: dict[int, tuple[str, int]] = {}
    for place in places:
        with suppress(OSError):
            disk = os.statvfs(place)
            if disk.f_blocks and not disk.f_flag & os.ST_RDONLY:  # a read-only image is always full
                out_of_inodes = disk.f_files and not disk.f_favail
                found.setdefault(disk.f_fsid, (place, 0 if out_of_inodes else disk.f_bavail * disk.f_frsize))
    return dict(found.values())
