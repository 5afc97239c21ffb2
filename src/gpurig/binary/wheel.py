"""Read a wheel, touching as few of its bytes as will answer."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import BinaryIO

from gpurig.binary import limits
from gpurig.binary.archive import Member, read_directory
from gpurig.binary.data import FileData
from gpurig.binary.declared import declaration_kind, declared_needs, is_framework
from gpurig.binary.limits import MalformedError
from gpurig.binary.members import read_framework, read_undeclared
from gpurig.binary.metadata import Package, parse_metadata
from gpurig.binary.summary import may_be_elf, summarise
from gpurig.binary.unpack import read_text

_THREADS = 4


def read_wheel(file: BinaryIO, filename: str, *, budget: int | None = None, threads: int = _THREADS) -> Package:
    """The wheel's metadata and needs.

    The start of every library is always read, for its floors. Targets come from a framework's declarations, or else
    from the code. With a `budget`, the search for code stops once that many bytes of the file have been read, and
    large libraries are sampled; `needs.unseen` then says so.
    """
    with limits.blaming(filename), ExitStack() as cleanup:
        pool = ThreadPoolExecutor(threads)
        archive = FileData(file)
        cleanup.callback(pool.shutdown, cancel_futures=True)
        cleanup.callback(archive.abandon)
        members = read_directory(archive)
        package = _metadata(archive, members)
        chosen = {kind: member for member in reversed(members) if (kind := declaration_kind(member.name))}
        texts = dict(zip(chosen, pool.map(lambda member: read_text(archive, member), chosen.values()), strict=True))
        native = [member for member in members if member.size >= 64 and may_be_elf(member.name, member.executable)]
        limits.at_most(len(native), limits.LIBRARIES, "the number of libraries")
        limits.refuse_bomb(sum(member.size for member in native), archive.size)
        native.sort(key=lambda member: -member.packed_size)
        if is_framework(texts):
            libraries = read_framework(archive, native, pool, declared_needs(texts), budget)
        else:
            libraries = read_undeclared(archive, native, pool, budget)
        return summarise(package, [member.name for member in members], texts, libraries)


def read_wheel_metadata(file: BinaryIO, filename: str) -> Package:
    """Only the name, version, requirements and tags."""
    with limits.blaming(filename):
        archive = FileData(file)
        return _metadata(archive, read_directory(archive))


def _metadata(archive: FileData, members: Sequence[Member]) -> Package:
    def text(name: str) -> str:
        for member in members:
            if member.name.endswith(f".dist-info/{name}") and member.name.count("/") == 1:
                return read_text(archive, member)
        raise MalformedError(f"it is a zip archive but not a wheel: it has no .dist-info/{name}")

    return parse_metadata(text("METADATA"), text("WHEEL"))
