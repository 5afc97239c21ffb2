"""Bytes that are read by offset, wherever they lie."""

import io
import threading
from collections.abc import Callable
from struct import Struct
from typing import IO, Any, Protocol

from gpurig.binary.limits import MalformedError


class Data(Protocol):
    size: int

    def read(self, offset: int, count: int) -> bytes:
        """Fewer bytes than asked only at the end."""


class FileData:
    """A seekable file, safe to share between threads. One with a `read_at` method is read in parallel."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._lock = threading.Lock()
        self._read_at: Callable[[int, int], bytes] = getattr(file, "read_at", self._seek_and_read)
        self.size = file.seek(0, io.SEEK_END)
        self.spent = 0

    def abandon(self) -> None:
        """Make every read come up empty, so that other threads stop soon after one has failed."""
        self.size = 0

    def read(self, offset: int, count: int) -> bytes:
        count = min(count, self.size - offset)
        if count <= 0:
            return b""
        with self._lock:
            self.spent += count
        return self._read_at(offset, count)

    def _seek_and_read(self, offset: int, count: int) -> bytes:
        with self._lock:
            self._file.seek(offset)
            return self._file.read(count)


def exactly(data: Data, offset: int, count: int) -> bytes:
    found = data.read(offset, count) if 0 <= offset <= data.size - count else b""
    if len(found) < count:
        raise MalformedError("it is truncated, or a table points past its end")
    return found


def record(data: Data, offset: int, layout: Struct) -> tuple[Any, ...]:
    return layout.unpack(exactly(data, offset, layout.size))


def what_it_is(start: bytes, otherwise: str) -> str:
    """Name the things that are commonly saved in place of a package."""
    text = start.lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    if text.startswith((b"<!doctype", b"<html", b"<head", b"<?xml")):
        return "it is a web page, probably an error or login page saved in its place"
    if text.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer, not the file itself"
    return otherwise if start else "it is empty"
