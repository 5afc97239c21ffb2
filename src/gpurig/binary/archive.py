"""A zip file's directory. Unlike `zipfile`, it holds sizes to limits and lets members be read in part."""

import re
from struct import Struct
from typing import NamedTuple

from gpurig.binary import limits
from gpurig.binary.data import Data, exactly, record, what_it_is
from gpurig.binary.limits import MalformedError, at_most

_END = Struct("<4s6xHII2x")
_END64_LOCATOR = Struct("<4s4xQ4x")
_END64 = Struct("<4s28xQQQ")
_ENTRY = Struct("<4s4xHH4xIIIHHH4xII")
_EXTRA = Struct("<HH")
_IN_ZIP64 = 0xFFFFFFFF


class Member(NamedTuple):
    name: str
    size: int
    packed_size: int
    offset: int
    method: int
    crc: int
    encrypted: bool
    executable: bool


def read_directory(data: Data) -> list[Member]:
    count, size, offset = _locate(data)
    at_most(count, limits.MEMBERS, "the number of members")
    directory = exactly(data, offset, at_most(size, limits.DIRECTORY_BYTES, "the zip directory's size"))
    members, at = [], 0
    while at < size:
        if at + _ENTRY.size > size or not directory.startswith(b"PK\1\2", at):
            raise MalformedError("its zip directory is corrupt")
        _, flags, method, crc, packed, whole, name_size, extra_size, comment_size, mode, start = _ENTRY.unpack_from(
            directory, at
        )
        extra = at + _ENTRY.size + name_size
        name = directory[at + _ENTRY.size : extra].decode(errors="replace")
        if _IN_ZIP64 in (whole, packed, start):
            whole, packed, start = _widened(directory[extra : extra + extra_size], whole, packed, start)
        if start + packed > offset:
            raise MalformedError(f"{name} lies outside the archive")
        members.append(Member(name, whole, packed, start, method, crc, bool(flags & 1), bool(mode >> 16 & 0o111)))
        at = extra + extra_size + comment_size
    at_most(len(members), limits.MEMBERS, "the number of members")
    if sum(member.packed_size for member in members) > data.size:
        raise MalformedError("its members overlap, as in a zip bomb")
    return members


def _locate(data: Data) -> tuple[int, int, int]:
    """The directory's count, size and offset. The end record may be followed by a comment of 64 kB."""
    for reach in (256, 66_000):
        tail = data.read(max(0, data.size - reach), reach)
        ends = [found.start() for found in re.finditer(b"PK\5\6", tail) if found.start() + _END.size <= len(tail)]
        if ends and (ends[-1] >= _END64_LOCATOR.size or len(tail) == data.size):
            break
    if not ends:
        start = data.read(0, 256)
        cut = "it is cut short: the zip directory is missing"
        raise MalformedError(what_it_is(start, cut if start.startswith(b"PK") else "it is not a zip archive"))
    end = ends[-1]
    _, count, size, offset = _END.unpack_from(tail, end)
    if end >= _END64_LOCATOR.size and tail.startswith(b"PK\6\7", end - _END64_LOCATOR.size):
        magic, count, size, offset = record(data, _END64_LOCATOR.unpack_from(tail, end - 20)[1], _END64)
        if magic != b"PK\6\6":
            raise MalformedError("its zip directory is corrupt")
    return count, size, offset


def _widened(extra: bytes, *narrow: int) -> list[int]:
    at = 0
    while at + _EXTRA.size <= len(extra):
        kind, size = _EXTRA.unpack_from(extra, at)
        at += _EXTRA.size
        if kind == 1 and min(size, len(extra) - at) >= 8 * narrow.count(_IN_ZIP64):
            wide = iter(Struct(f"<{narrow.count(_IN_ZIP64)}Q").unpack_from(extra, at))
            return [next(wide) if value == _IN_ZIP64 else value for value in narrow]
        at += size
    raise MalformedError("a zip64 record is missing")
