"""Read the files that people hand us, however their editor saved them."""

import codecs
import re
from pathlib import Path

from gpurig.model.errors import InputError

SIZE_LIMIT = 16 * 2**20

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def sniff_encoding(head: bytes) -> str:
    """The encoding of a text that starts with these bytes."""
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    sample = head[:4096]
    for encoding, high_bytes in (("utf-16-le", sample[1::2]), ("utf-16-be", sample[::2])):
        if high_bytes.count(0) > len(sample) * 0.3 and sample.count(0) < len(sample) * 0.6:
            return encoding
    for encoding in ("utf-8", "gb18030"):
        try:
            codecs.getincrementaldecoder(encoding)().decode(head)
        except UnicodeDecodeError:
            continue
        return encoding
    return "cp1252"


def decode(data: bytes) -> str:
    """Text with "\\n" line ends and no byte order mark."""
    return data.decode(sniff_encoding(data), errors="replace").replace("\r\n", "\n").replace("\r", "\n")


def unpasted(text: str) -> str:
    """Without what copying from a web page adds: a Markdown fence, and spaces that only look like spaces."""
    return re.sub(r"(?m)^```\w*[ \t]*$|\u200b", "", re.sub(r"[\u00a0\u202f]", " ", text))


def read_user_file(path: Path, what: str) -> str:
    """`what` names the file in errors: "machine file"."""
    try:
        with path.open("rb") as file:
            data = file.read(SIZE_LIMIT + 1)
    except OSError as error:
        raise InputError(f"Cannot read the {what} {path}: {error.strerror}.", "Check the path.") from None
    if len(data) > SIZE_LIMIT:
        raise InputError(f"The {what} {path} is over the limit of {SIZE_LIMIT >> 20} MiB.", "Check the path.")
    return decode(data)
