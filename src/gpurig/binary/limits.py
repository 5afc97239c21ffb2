"""Files come from strangers, so every size and count that one states is held to a limit."""

from collections.abc import Iterator
from contextlib import contextmanager

from gpurig.model.errors import InputError

MEMBERS = 500_000
LIBRARIES = 10_000
DIRECTORY_BYTES = 64 << 20
MEMBER_BYTES = 16 << 30
TEXT_BYTES = 8 << 20
TABLE_BYTES = 64 << 20  # one table of an ELF file
TABLE_ENTRIES = 4096  # dynamic entries, symbol versions, the targets of one fat binary
FAT_BINARIES = 200_000  # true or false starts, in one library
_RATIO, _RATIO_FROM_BYTES = 200, 64 << 20


class MalformedError(Exception):
    """Says what is wrong with the bytes; `blaming` adds the file's name."""


def at_most(count: int, limit: int, what: str) -> int:
    if count > limit:
        raise MalformedError(f"{what} is {count:,}, past the limit of {limit:,}")
    return count


def refuse_bomb(size: int, packed_size: int) -> None:
    if size > _RATIO_FROM_BYTES:
        at_most(size // max(packed_size, 1), _RATIO, "the compression ratio")


@contextmanager
def blaming(name: str) -> Iterator[None]:
    try:
        yield
    except MalformedError as error:
        raise InputError(f"Cannot read {name}: {error}.", "Download or build it again.") from None
    except OSError as error:
        if error.errno is None:  # how bz2 reports bad data
            raise InputError(f"Cannot read {name}: it is corrupt.", "Download or build it again.") from None
        fix = "Check its permissions, and that TMPDIR has room for its largest library."
        raise InputError(f"Cannot read {name}: {error.strerror}.", fix) from None


@contextmanager
def inside(member: str) -> Iterator[None]:
    try:
        yield
    except MalformedError as error:
        raise MalformedError(f"in {member}, {error}") from None
