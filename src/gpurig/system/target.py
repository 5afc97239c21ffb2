"""The system that root steps change: its lock, and whether it is the one that they were planned for."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gpurig.catalog.systems import base_of
from gpurig.host.files import Files
from gpurig.model.errors import BusyError, InputError
from gpurig.model.versions import number
from gpurig.probing import os_release
from gpurig.system.record import RECORDS

_held: set[Path] = set()


@contextmanager
def system_lock(root: Path | None) -> Iterator[None]:
    """On a folder of the system itself, so that it holds across users and state folders. It dies with the process."""
    folder = Files(root).locate("/etc")
    if folder in _held:
        yield
        return
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise InputError(f"Cannot open {folder}: {error.strerror}.", "Mount the system image there.") from None
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BusyError(f"Another gpurig is changing {root or 'this system'}.", "Wait for it to end.") from None
        _held.add(folder)
        yield
    finally:
        _held.discard(folder)
        os.close(descriptor)


def must_be(planned: str, root: Path | None) -> None:
    """`planned` is as in "rhel 9.4". Another minor release of it will do."""
    files = Files(root)
    found = os_release.parse(files.text("/etc/os-release") or files.text("/usr/lib/os-release") or "")
    base, (family, _, version) = base_of(found), planned.partition(" ")
    if planned and not (base and base.family == family and number(base.version)[:1] == number(version)[:1]):
        actual = f"{found.id} {found.version or ''}".strip() if found.id else "of an unknown kind"
        raise BusyError(
            f"The plan is for {planned}, but {root or 'this system'} is {actual}.",
            "Plan again, with a machine file that does not contradict it.",
            cause="stale-plan",
        )


def has_record(run: str, root: Path | None) -> bool:
    return Files(root).exists(f"{RECORDS}/{run}") is not False


def is_sealed(run: str, root: Path | None) -> bool:
    """Whether root has a hash of this run's plan."""
    return bool(Files(root).exists(f"{RECORDS}/{run}/seal"))
