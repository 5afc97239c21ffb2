"""One CUDA fat binary: the cubins and PTX of one source file."""

import re
from struct import Struct
from typing import NamedTuple

from gpurig.binary import limits
from gpurig.binary.data import Data, record
from gpurig.binary.limits import MalformedError, at_most

MAGIC = b"\x50\xed\x55\xba\x01\x00\x10\x00"
_HEADER = Struct("<8xQ")
_ENTRY = Struct("<H2xIQ8xHHI8xQ")
_PTX, _CUBIN = 1, 2
_SUFFIXES = {0x100000: "a", 0x200000: "f"}
# The first CUDA release whose driver compiles each PTX version, where it is not (major + 4).minor.
# Source: "PTX Release History" in NVIDIA's PTX ISA manual.
_CUDA_OF_PTX = {
    (4, 2): "7.0", (4, 3): "7.5", (5, 0): "8.0", (6, 0): "9.0", (6, 1): "9.1", (6, 2): "9.2", (6, 3): "10.0",
    (6, 4): "10.1", (6, 5): "10.2", (8, 6): "12.7", (8, 7): "12.8", (8, 8): "12.9",
}  # fmt: skip


class Kernels(NamedTuple):
    """The targets of one fat binary or bundle, spelt "sm_90a", "compute_80" or "gfx90a:xnack-"."""

    targets: frozenset[str]
    end: int
    cuda: str | None = None


def read_fatbin(data: Data, offset: int) -> Kernels:
    at = offset + _HEADER.size
    end = at_most(at + record(data, offset, _HEADER)[0], data.size, "the end of a fat binary")
    targets: set[str] = set()
    cuda = None
    for _ in range(limits.TABLE_ENTRIES):
        if at == end:
            return Kernels(frozenset(targets), end, cuda)
        kind, header_size, size, minor, major, number, flags = record(data, at, _ENTRY)
        if header_size < _ENTRY.size or at + header_size + size > end or number > 9999:
            break
        name = str(number) + "".join(suffix for bit, suffix in _SUFFIXES.items() if flags & bit)
        if kind == _PTX:
            targets.add(f"compute_{name}")
            cuda = _CUDA_OF_PTX.get((major, minor)) or (f"{major + 4}.{minor}" if 7 <= major < 20 else cuda)
        elif kind == _CUBIN:
            targets.add(f"sm_{name}")
            cuda = cuda or _toolkit_of_cubin(data.read(at + header_size, min(size, 4096)))
        at += header_size + size
    raise MalformedError("a CUDA fat binary is corrupt")


def _toolkit_of_cubin(start: bytes) -> str | None:
    """An uncompressed cubin names its compiler: in `e_version` (126 is 12.6) under ABI 7, later in a note."""
    if start.startswith(b"\x7fELF") and len(start) > 24 and start[8] == 7 and start[20] >= 80:
        return f"{start[20] // 10}.{start[20] % 10}"
    found = re.search(rb"Cuda compilation tools, release (\d+\.\d+)", start)
    return found[1].decode() if found else None
