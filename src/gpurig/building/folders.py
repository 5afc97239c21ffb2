"""Cached folders that appear whole or not at all, however many runs want them."""

import fcntl
import hashlib
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from gpurig.host.folders import cache_folder
from gpurig.model.errors import BusyError

_COMPLETE = ".gpurig-complete"


def digest(*words: object) -> str:
    return hashlib.sha256(repr(words).encode()).hexdigest()[:12]


@contextmanager
def locked(folder: Path, *, busy: BusyError | None = None) -> Iterator[None]:
    """Waits for another holder, or raises `busy`. The lock dies with its process."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_name(folder.name + ".lock").open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (fcntl.LOCK_NB if busy else 0))
        except BlockingIOError:
            assert busy
            raise busy from None
        yield


def cached(kind: str, name: str, fill: Callable[[Path], object]) -> Path:
    """`fill` works in the final place, since compilers and conda packages remember their paths."""
    folder = (cache_folder() / kind / name).resolve()
    if not is_complete(folder):
        with locked(folder):
            if not is_complete(folder):
                remove(folder)
                folder.mkdir(parents=True)
                fill(folder)
                (folder / _COMPLETE).touch()
    return folder


def is_complete(folder: Path) -> bool:
    return (folder / _COMPLETE).exists()


def remove(folder: Path) -> None:
    """bazel leaves folders without write permission."""
    if folder.exists():
        shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():
        for inner in (path for path in folder.rglob("*") if path.is_dir() and not path.is_symlink()):
            inner.chmod(0o700)
        shutil.rmtree(folder)


def write_script(path: Path, *command: str | Path) -> Path:
    """A program that runs `command` with its own arguments added."""
    import shlex

    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n', encoding="utf-8")
    path.chmod(0o755)
    return path


def link(path: Path, target: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.symlink_to(target)
