"""One member of a zip file, unpacked only as far as it is read."""

import tempfile
import zlib
from struct import Struct
from typing import Self

from gpurig.binary import limits
from gpurig.binary.archive import Member
from gpurig.binary.data import Data, exactly
from gpurig.binary.limits import MalformedError

_LOCAL = Struct("<4s22xHH")
_STORED, _DEFLATED = 0, 8
_FIRST_STEP, _LARGEST_STEP = 16 << 10, 4 << 20
_IN_MEMORY = 8 << 20
_PIECE = 1 << 20


class Unpacked:
    """Deflate cannot seek, so what has been unpacked is kept: in memory at first, then in a temporary file."""

    def __init__(self, archive: Data, member: Member) -> None:
        if member.encrypted or member.method not in (_STORED, _DEFLATED):
            raise MalformedError("the data is encrypted, or packed by a method other than deflate")
        limits.refuse_bomb(limits.at_most(member.size, limits.MEMBER_BYTES, "the size"), member.packed_size)
        self._archive, self._member = archive, member
        self.size = member.size
        # One request brings the local header, whose length is not known yet, and the first data.
        guess = _LOCAL.size + len(member.name.encode()) + 64
        first = archive.read(member.offset, guess + min(member.packed_size, _FIRST_STEP))
        if len(first) < _LOCAL.size or not first.startswith(b"PK\3\4"):
            raise MalformedError("the zip header is corrupt")
        header = _LOCAL.size + sum(_LOCAL.unpack_from(first)[1:])
        self._start = member.offset + header
        self._waiting = first[header : header + member.packed_size]
        self.spent = len(self._waiting)
        self.available = 0  # how far `read` costs nothing more
        self._inflater = zlib.decompressobj(-zlib.MAX_WBITS)
        self._crc = 0
        self._kept = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115 - closed by __exit__

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._kept.close()

    def read(self, offset: int, count: int) -> bytes:
        end = min(offset + count, self.size)
        if offset >= end:
            return b""
        while self.available < end:
            self.advance()
        self._kept.seek(offset)
        return self._kept.read(end - offset)

    def finish(self) -> None:
        """Unpack all of it, which checks its checksum."""
        while self.available < self.size:
            self.advance(_LARGEST_STEP)

    def advance(self, least: int = _FIRST_STEP) -> None:
        """Unpack one more piece. Steps grow with what was spent, so that few are needed and little is wasted."""
        left = self._member.packed_size - self.spent
        if not self._waiting and left:
            step = min(left, max(least, self.spent // 16, min(self.spent, 256 << 10)), _LARGEST_STEP)
            self._waiting = exactly(self._archive, self._start + self.spent, step)
            self.spent += step
        had_input = bool(self._waiting)
        piece = self._next_piece()
        self._kept.seek(self.available)
        self.available += self._kept.write(piece)
        self._crc = zlib.crc32(piece, self._crc)
        ended = self._inflater.eof or not (piece or had_input)
        if self.available > self.size or (ended and self.available < self.size):
            raise MalformedError("the data is corrupt: it does not have its stated size")
        if self.available == self.size and self._crc != self._member.crc:
            raise MalformedError("the data is corrupt: its checksum is wrong")

    def _next_piece(self) -> bytes:
        if self._member.method == _STORED:
            piece, self._waiting = self._waiting, b""
            return piece
        try:
            piece = self._inflater.decompress(self._waiting, _PIECE)
        except zlib.error:
            raise MalformedError("the compressed data is corrupt") from None
        self._waiting = self._inflater.unconsumed_tail
        return piece


def read_text(archive: Data, member: Member) -> str:
    with limits.inside(member.name), Unpacked(archive, member) as data:
        return data.read(0, limits.at_most(member.size, limits.TEXT_BYTES, "the size")).decode(errors="replace")
