"""What one ELF file says about itself."""

import re
from dataclasses import dataclass, field

import msgspec

from gpurig.binary.data import Data
from gpurig.binary.elf import Elf
from gpurig.binary.gpu_code import GpuCode
from gpurig.binary.symbol_versions import search_required
from gpurig.binary.unpack import Unpacked

_LONGEST_HEAD = 64 << 20
_SONAME = re.compile(rb"lib(?<=\0lib)[\w+.-]{1,80}?\.so(?:\.\d+){0,4}(?=\0)")
# A function of torch that takes or gives a std::string, in each of libstdc++'s two manglings.
_TORCH_NEW_ABI = re.compile(rb"\0_ZNK?(?:3c10|2at|5torch)\w{0,400}?(?:St7__cxx11|B5cxx11)")
_TORCH_OLD_ABI = re.compile(rb"\0_ZNK?(?:3c10|2at|5torch)\w{0,400}?(?:RKSs|ESs\0)")
_SYSTEM_LIBRARY = re.compile(r"(lib(c|m|dl|rt|pthread|util|resolv|mvec|stdc\+\+)|ld-linux[\w-]*|ld64)\.so")


class _KpackReference(msgspec.Struct):
    kpack_search_paths: tuple[str, ...] = ()


@dataclass(eq=False)
class Library:
    path: str
    arch: str
    versions: list[str] | None = None  # the symbol versions that it asks of the system; None where unseen
    soname: str | None = None
    needed: tuple[str, ...] = ()
    executable_stack: bool = False
    isa_level: int = 0
    cxx11_abi: bool | None = None  # of its calls into torch
    code: GpuCode = field(default_factory=GpuCode)
    kpacks: tuple[str, ...] = ()  # where its GPU code was moved to, as patterns relative to it
    head_size: int = 0  # the packed bytes that its floors cost
    linkage_seen: bool = False
    code_seen: bool = False  # all of it

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


def read_whole(elf: Elf, path: str, *, with_code: bool = True) -> Library:
    linkage = elf.linkage()
    library = Library(
        path,
        elf.arch,
        # What a bundled copy of libstdc++ must define is no demand on the machine.
        versions=[version for soname, version in linkage.required_versions if _SYSTEM_LIBRARY.match(soname)],
        soname=linkage.soname,
        needed=linkage.needed,
        executable_stack=elf.executable_stack,
        isa_level=elf.isa_level(elf.data.size),
        linkage_seen=True,
        code_seen=with_code,
    )
    if any(name.startswith(("libc10", "libtorch")) for name in (*linkage.needed, library.name)):
        library.cxx11_abi = _torch_abi(elf.symbol_names())
    if with_code:
        _read_code(elf, library)
    return library


def _read_code(elf: Elf, library: Library) -> None:
    sections = elf.sections()
    if sections:
        library.code.scan_sections(elf.data, sections)
    else:
        library.code.scan(elf.data, 0, elf.data.size)
    for section in sections:
        if section.name == ".rocm_kpack_ref":
            library.kpacks = _kpack_patterns(elf.data, section.offset, section.size)
            break


def _kpack_patterns(data: Data, offset: int, size: int) -> tuple[str, ...]:
    try:
        reference = msgspec.msgpack.decode(data.read(offset, min(size, 1 << 16)).rstrip(b"\0"), type=_KpackReference)
        return reference.kpack_search_paths or ("",)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return ("",)  # the code was moved, but it cannot be told where


def read_head(elf: Elf, data: Unpacked, path: str) -> Library:
    """The floors of a packed library, from as little of its start as holds them."""
    library = Library(path, elf.arch)
    searched = 0
    while searched < min(data.size, _LONGEST_HEAD):
        if data.available <= searched:
            data.advance()
        upto = data.available
        if found := search_required(data, max(0, searched - 8), upto):
            table_at, library.versions = found
            _read_strings(library, data, min(data.available, table_at + (1 << 16)))
            break
        searched = upto
    if data.available == data.size:
        return read_whole(elf, path)
    library.head_size = data.spent
    if elf.segments_at < data.available:  # patchelf can move even these to the end
        library.executable_stack = elf.executable_stack
        library.isa_level = elf.isa_level(data.available)
    return library


def _read_strings(library: Library, data: Data, end: int) -> None:
    """Unless it was moved, the string table lies beside the version table, with the names of the libraries."""
    names: dict[str, None] = {}
    for at in range(0, end, 1 << 20):
        piece = data.read(at, min(end - at, (1 << 20) + 128))
        names |= dict.fromkeys(name.decode() for name in _SONAME.findall(piece))
    library.needed = tuple(names)
    if any(name.startswith(("libc10", "libtorch")) for name in (*names, library.name)):
        library.cxx11_abi = _torch_abi(data.read(0, min(end, 4 << 20)))


def _torch_abi(symbols: bytes) -> bool | None:
    if _TORCH_NEW_ABI.search(symbols):
        return True
    return False if _TORCH_OLD_ABI.search(symbols) else None
