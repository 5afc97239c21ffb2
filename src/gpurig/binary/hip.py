"""One HIP offload bundle, plain or compressed: the code objects of one source file."""

import io
import re
import zlib
from struct import Struct

from gpurig.binary import limits
from gpurig.binary.data import Data, FileData, exactly, record
from gpurig.binary.fatbin import Kernels
from gpurig.binary.limits import MalformedError, at_most

PLAIN_MAGIC = b"__CLANG_OFFLOAD_BUNDLE__"
COMPRESSED_MAGIC = b"CCOB"
SPIRV = "amdgcnspirv"
_COUNT = Struct("<24xQ")
_ENTRY = Struct("<QQQ")
_COMPRESSION = Struct("<4xHH")
_TOTAL_SIZE = {1: Struct("<20x"), 2: Struct("<8xI12x"), 3: Struct("<8xQ16x")}  # each spans its whole header
_ZLIB, _ZSTD = 0, 1
_TABLE_BYTES = 16 << 10
_FIRST_BLOCK_BYTES = 132 << 10  # zstd yields nothing before a block of up to 128 kB is whole
_TARGET = re.compile(rf"-(gfx[0-9a-f]+(?:(?:-\d+)?-generic)?(?::[a-z-]*[a-z][+-])*|{SPIRV})$")


def read_plain(data: Data, offset: int) -> Kernels:
    targets, size = _entries(data, offset)
    return Kernels(targets, at_most(offset + size, data.size, "the end of a HIP bundle"))


def read_compressed(data: Data, offset: int) -> Kernels:
    version, method = record(data, offset, _COMPRESSION)
    if version not in _TOTAL_SIZE or method not in (_ZLIB, _ZSTD):
        raise MalformedError(f"a compressed HIP bundle has the unknown format {version}.{method}")
    header = _TOTAL_SIZE[version]
    (total,) = record(data, offset, header) or (0,)  # version 1 does not state it
    at_most(offset + total, data.size, "the end of a HIP bundle")
    wanted = min(total - header.size, _FIRST_BLOCK_BYTES) if total else _FIRST_BLOCK_BYTES
    table = _unpack_start(data.read(offset + header.size, wanted), method)
    if not table.startswith(PLAIN_MAGIC):
        raise MalformedError("a compressed HIP bundle is corrupt")
    return Kernels(_entries(FileData(io.BytesIO(table)), 0)[0], offset + max(total, header.size))


def _unpack_start(packed: bytes, method: int) -> bytes:
    from gpurig.binary.zstd import ZstdDecompressor, ZstdError

    try:
        return (zlib.decompressobj() if method == _ZLIB else ZstdDecompressor()).decompress(packed, _TABLE_BYTES)
    except (zlib.error, ZstdError):
        return b""


def _entries(data: Data, offset: int) -> tuple[frozenset[str], int]:
    count = at_most(record(data, offset, _COUNT)[0], limits.TABLE_ENTRIES, "the number of HIP targets")
    at, targets, reach = offset + _COUNT.size, set(), 0
    for _ in range(count):
        start, size, length = record(data, at, _ENTRY)
        name = exactly(data, at + _ENTRY.size, at_most(length, 256, "the length of a HIP target's name"))
        if not re.fullmatch(rb"[\w.:+-]+", name):
            raise MalformedError("a HIP bundle is corrupt")
        if size and (target := _TARGET.search(name.decode())):
            targets.add(target[1])
        at += _ENTRY.size + length
        reach = max(reach, start + size)
    return frozenset(targets), max(reach, at - offset)
