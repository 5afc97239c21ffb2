"""Cut a stream of bytes in any encoding into overlapping blocks of clean UTF-8."""

import codecs
import re
from collections.abc import Callable

from gpurig.diagnose.logs.cleaning import clean
from gpurig.host.text import sniff_encoding

BLOCK_SIZE = 2**17
# Longer than any message, so that none is lost between two blocks.
_OVERLAP = 2048
# Accented Latin letters pass for GBK too, but they do not come four in a row.
_IDEOGRAPHS = re.compile(rb"[\x81-\xfe]{4}")


class LogStream:
    def __init__(self, on_block: Callable[[bytes], None]) -> None:
        self._on_block = on_block
        self._unread = bytearray()
        self._sniffed = False
        self._wide: codecs.IncrementalDecoder | None = None
        self._open_line = b""
        self._overlap = b""

    def feed(self, data: bytes) -> None:
        self._unread += data
        if len(self._unread) >= BLOCK_SIZE:
            text = self._take()
            cut = _last_break(text)
            self._open_line = text[cut:]
            self._emit(text[:cut])

    def close(self) -> None:
        if text := self._take():
            self._emit(text + b"\n")

    def _take(self) -> bytes:
        data = bytes(self._unread)
        self._unread.clear()
        if not self._sniffed:
            self._sniffed = True
            if (encoding := sniff_encoding(data)).startswith(("utf-16", "utf-32")):
                self._wide = codecs.getincrementaldecoder(encoding)(errors="replace")
        if self._wide:
            data = self._wide.decode(data).encode()
        text, self._open_line = self._open_line + data, b""
        return text

    def _emit(self, text: bytes) -> None:
        block = self._overlap + clean(_as_utf8(text))
        self._on_block(block)
        tail = block[-_OVERLAP:]
        self._overlap = tail[tail.find(b"\n", 0, _OVERLAP // 2) + 1 :]


def _last_break(text: bytes) -> int:
    """Where to end a block: after a line if possible, else after a word."""
    for mark in (b"\n", b"\r", b" "):
        if (found := text.rfind(mark, len(text) // 2)) >= 0:
            return found + 1
    # Not inside a character, which would make the whole line pass for another encoding.
    return next((at for at in range(len(text), len(text) - 64, -1) if text[at - 1 : at].isascii()), len(text))


def _as_utf8(text: bytes) -> bytes:
    """A build log mixes the encodings of the programs that wrote it, so only the lines that are not UTF-8 change."""
    if _is_utf8(text):
        return text
    lines = text.splitlines(keepends=True)
    odd = {line for line in lines if not _is_utf8(line)}
    legacy = "gb18030" if any(map(_IDEOGRAPHS.search, odd)) else "cp1252"
    return b"".join(line.decode(legacy, errors="replace").encode() if line in odd else line for line in lines)


def _is_utf8(text: bytes) -> bool:
    try:
        text.decode()
    except UnicodeDecodeError:
        return False
    return True
