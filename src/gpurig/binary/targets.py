"""Which GPUs a package is really built for. The union of all its targets would overstate that."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpurig.binary.declared import in_order
from gpurig.binary.elf_file import Library

# NVIDIA's and AMD's own libraries, which other packages bundle. They keep a separate kernel for each target.
VENDOR_LIBRARY = re.compile(
    r"lib(cu(blas|dart|dnn|fft|file|pti|rand|solver|sparse|tensor|dss|inj)|nv(jpeg|rtc|JitLink|infer|shmem|perf|comp)"
    r"|npp|[nr]ccl\b|roc(blas|fft|rand|solver|sparse|alution|tracer|profiler|m_|m-)|hip(blas|fft|rand|solver|sparse|rtc)"
    r"|amd(hip|_comgr)|hsa-|MIOpen|magma|aotriton)"
)
_VENDOR_FOLDER = re.compile(r"(^|/)(nvidia|cupti|third_party/cuda)/")
_NEARLY_ALL = 0.75  # of the count of the most common target
_STRAY = 0.1  # of the same; also the least share of kernels that a main library has
_KERNEL_FILE = re.compile(r"[_-](gfx[0-9a-f]+(?:(?:-\d)?-generic)?)(?![0-9A-Za-z])")


class Targets(NamedTuple):
    common: frozenset[str] = frozenset()
    partial: frozenset[str] = frozenset()
    libraries: tuple[Library, ...] = ()  # those that decided it


def is_vendors(path: str) -> bool:
    """Whether NVIDIA or AMD built this file. Its targets say nothing about a package that merely bundles it."""
    return bool(VENDOR_LIBRARY.match(path.rpartition("/")[2]) or _VENDOR_FOLDER.search(path))


def package_targets(libraries: Sequence[Library]) -> Targets:
    """What nearly all kernels of the main library are built for, for each vendor."""
    with_code = [library for library in libraries if library.code.counts]
    own = [library for library in with_code if not VENDOR_LIBRARY.match(library.name)] or with_code
    mains: list[Library] = []
    for prefixes in (("sm_", "compute_"), ("gfx", "amdgcn")):
        mains += _main([library for library in own if any(name.startswith(prefixes) for name in _tally(library))])
    common = frozenset(target for library in mains for target in _shared_by(library, _NEARLY_ALL))
    some = frozenset(target for library in own for target in _shared_by(library, _STRAY))
    return Targets(common, some - common, tuple({library.path: library for library in mains}.values()))


def _main(libraries: list[Library]) -> list[Library]:
    """The substantial library with the widest reach, and its twins for other toolkits (libx_cuda118, libx_cuda126)."""
    if not libraries:
        return []
    most = max(library.code.counts.total() for library in libraries)
    substantial = [library for library in libraries if library.code.counts.total() >= _STRAY * most]
    main = max(substantial, key=lambda library: (len(_shared_by(library, _NEARLY_ALL)), library.code.counts.total()))
    family = re.sub(r"(cu|cuda|rocm)_?\d+", r"\1", main.path)
    return [library for library in libraries if re.sub(r"(cu|cuda|rocm)_?\d+", r"\1", library.path) == family]


def _tally(library: Library) -> Counter[str]:
    tally: Counter[str] = Counter()
    for targets, count in library.code.counts.items():
        tally.update(dict.fromkeys(targets, count))
    return tally


def _shared_by(library: Library, share: float) -> set[str]:
    tally = _tally(library)
    most = max(tally.values())
    per_target_kernels = VENDOR_LIBRARY.match(library.name) or 2 * most <= library.code.counts.total()
    return {target for target, count in tally.items() if per_target_kernels or count >= share * most}


def rocblas_targets(paths: Iterable[str]) -> tuple[str, ...] | None:
    """The targets of rocBLAS's kernel files, or None if it brings none. hipBLASLt's look alike but do not count."""
    files = [path for path in paths if "TensileLibrary" in path and not re.search(r"(?i)hip(blas|sparse)lt/", path)]
    return in_order([found[1] for path in files if (found := _KERNEL_FILE.search(path.rpartition("/")[2]))]) or None


def kpack_targets(paths: Iterable[str], patterns: Iterable[str] = ("@GFXARCH@.kpack",)) -> tuple[str, ...]:
    """The targets of the kpack archives among `paths` whose names a library's search patterns admit."""
    names = [pattern.rpartition("/")[2].partition("@GFXARCH@") for pattern in patterns if pattern]
    archives = [path.rpartition("/")[2] for path in paths if path.endswith(".kpack")]
    wanted = [
        name for name in archives if any(name.startswith(head) and name.endswith(tail) for head, _, tail in names)
    ]
    return in_order([found[1] for name in wanted if (found := _KERNEL_FILE.search(name))])
