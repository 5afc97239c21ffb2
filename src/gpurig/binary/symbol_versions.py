"""The `.gnu.version_r` and `.gnu.version_d` tables, and how to find the first with nothing to point at it."""

import re
from functools import cache
from struct import Struct
from typing import NamedTuple

from gpurig.binary import limits
from gpurig.binary.data import Data, record
from gpurig.binary.limits import MalformedError, at_most

_RECORD = 16
_LONGEST_TABLE = 256 * _RECORD
# Nearly every library asks for one of these: the base versions of x86-64, aarch64 and libstdc++.
_ANCHORS = ("GLIBC_2.2.5", "GLIBC_2.17", "GLIBCXX_3.4")


class Requirement(NamedTuple):
    library: int  # offsets into the string table
    name: int
    hash: int
    weak: bool
    at: int


def required_versions(data: Data, offset: int, order: str = "<") -> list[Requirement]:
    library_layout, version_layout = Struct(order + "HHIII"), Struct(order + "IHHII")
    found: list[Requirement] = []
    while True:
        revision, count, library, first, following = record(data, offset, library_layout)
        at = offset + first
        if revision != 1 or not count or not 0 < first <= limits.TABLE_ENTRIES * _RECORD:
            raise MalformedError("the symbol version table is corrupt")
        at_most(len(found) + count, limits.TABLE_ENTRIES, "the number of symbol versions")
        for left in reversed(range(count)):
            digest, flags, _, name, step = record(data, at, version_layout)
            if left and not 0 < step <= _LONGEST_TABLE:
                raise MalformedError("the symbol version table is corrupt")
            found.append(Requirement(library, name, digest, bool(flags & 2), at))
            at += step
        if not following:
            return found
        offset += following


def defined_versions(data: Data, offset: int, order: str) -> list[int]:
    """String offsets of the names, without the entry that only names the library itself."""
    layout, names = Struct(order + "2xH8xII"), []
    for _ in range(limits.TABLE_ENTRIES):
        flags, first, following = record(data, offset, layout)
        if not flags & 1:
            names.append(record(data, offset + first, Struct(order + "I"))[0])
        if not following:
            return names
        offset += following
    raise MalformedError(f"it defines more than {limits.TABLE_ENTRIES} symbol versions")


def elf_hash(name: str) -> int:
    digest = 0
    for byte in name.encode():
        digest = (digest << 4) + byte
        digest = (digest ^ (digest & 0xF0000000) >> 24) & 0x0FFFFFFF
    return digest


@cache
def _names_by_hash() -> dict[int, str]:
    names = [f"GLIBC_2.{minor}" for minor in range(100)] + [f"GLIBCXX_3.4.{patch}" for patch in range(1, 100)]
    names += [f"CXXABI_1.3.{patch}" for patch in range(1, 50)] + [f"GLIBC_2.3.{patch}" for patch in (2, 3, 4)]
    return {elf_hash(name): name for name in (*names, *_ANCHORS, "CXXABI_1.3", "GLIBC_ABI_DT_RELR")}


@cache
def _anchor_pattern() -> re.Pattern[bytes]:
    return re.compile(b"|".join(re.escape(elf_hash(name).to_bytes(4, "little")) + b"\0\0" for name in _ANCHORS))


def search_required(data: Data, start: int, end: int) -> tuple[int, list[str]] | None:
    """The table's offset and the C and C++ versions in it, if it lies in this stretch.

    The table is near the start of a library, while what points at it, and often its strings, are at the far end
    of a deflate stream. Each entry holds the hash of its name, which both finds the table and names the versions.
    """
    for anchor, _ in zip(_anchor_pattern().finditer(data.read(start, end - start)), range(64), strict=False):
        at = start + anchor.start()
        near = _Stretch(data, max(at % _RECORD, at - _LONGEST_TABLE), at + _LONGEST_TABLE)
        for offset in range(0, at - near.start, _RECORD):  # the earliest start that parses is the whole table
            try:
                table = required_versions(near, offset)
            except MalformedError:
                continue
            if any(near.start + entry.at == at for entry in table):
                known = _names_by_hash()
                names = [known[entry.hash] for entry in table if entry.hash in known and not entry.weak]
                return near.start + offset, names
    return None


class _Stretch:
    """A copy of a few bytes, so that a false start cannot lead a read far into the stream."""

    def __init__(self, data: Data, start: int, end: int) -> None:
        self.start, self._bytes = start, data.read(start, end - start)
        self.size = len(self._bytes)

    def read(self, offset: int, count: int) -> bytes:
        return self._bytes[offset : offset + count]
