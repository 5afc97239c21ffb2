"""Fold a package's declarations and libraries into one `Needs`, with the toolkit and release that built it."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gpurig.binary.formats import UNIVERSAL, as_soname
from gpurig.binary.library import SPIRV, TORCH_LIBRARIES, Library
from gpurig.binary.metadata import (
    Package,
    Texts,
    find_pin,
    is_framework,
    parse_cpu_flags,
    parse_declarations,
    python_span,
    sort_targets,
)
from gpurig.core.machine import Device, Platform
from gpurig.core.needs import Needs
from gpurig.core.platforms import platforms_of_tag
from gpurig.core.versions import number, short

ANY_KPACK = ("@GFXARCH@.kpack",)
_KERNEL_FILE = re.compile(r"[_-](gfx[0-9a-f]+(?:(?:-\d)?-generic)?)(?![0-9A-Za-z])")


class DeviceMarks(NamedTuple):
    """How one device shows in a package's files. The patterns are regular expressions, for Linux's names."""

    linked: str  # the sonames that only a build for this device loads
    target_prefixes: tuple[str, ...] = ()  # of the targets in its fat binaries
    vendor_libraries: str = "(?!)"  # the names of the vendor's own libraries, which other packages bundle
    vendor_folders: tuple[str, ...] = ()  # where packages keep the vendor's files
    runtime_packages: tuple[str, ...] = ()  # the first words of the names of the vendor's own wheels
    torch_libraries: tuple[str, ...] = ()  # the starts of the sonames that only torch's build for this device has
    list_targets: Callable[[Needs], tuple[str, ...]] = lambda needs: ()
    # Takes the sonames that the package has or loads, and its main libraries.
    add_toolkit: Callable[[Needs, Package, Sequence[str], Sequence[Library]], Needs] | None = None
    # Where kernels may come in files of their own: takes the paths of those, and the libraries' search patterns.
    add_kernel_files: Callable[[Needs, Sequence[str], Sequence[str]], Needs] | None = None


def _add_cuda(needs: Needs, package: Package, sonames: Sequence[str], mains: Sequence[Library]) -> Needs:
    cuda_mains = [library for library in mains if "rocm" not in library.name]
    cuda = needs.cuda or _find_cuda_version(package, sonames, cuda_mains)
    return replace(needs, cuda=cuda, cudnn=needs.cudnn or _find_cudnn_version(package, sonames))


def _find_cuda_version(package: Package, sonames: Sequence[str], mains: Sequence[Library]) -> str | None:
    """Only the major version where the minor one is not recorded."""
    if label := re.search(r"\+.*?cu(?:da)?([89]|[1-3]\d)\.?(\d)(?!\d)", package.version):
        return f"{label[1]}.{label[2]}"
    compilers = {library.code.cuda for library in mains}
    if len(compilers) > 1:
        return None  # one library for each toolkit, chosen at run time
    if compiler := next(iter(compilers), None):
        return compiler
    if runtime := find_pin(package, r"nvidia-cuda-runtime(?:-cu\d+)?|cuda-toolkit"):
        return short(runtime)
    linked = _find_soname_version(sonames, r"libcudart(?:-\w+)?\.so\.(\d+(?:\.\d+)?)")
    # cuBLAS's soname is 10 for both 10.1 and 10.2, and all of CUDA 11 has the soname 11.0.
    linked = linked or _find_soname_version(sonames, r"libcublas\.so\.([\d.]+)")
    if linked == "11.0":
        return "11"
    return linked


def _find_cudnn_version(package: Package, sonames: Sequence[str]) -> str | None:
    if pin := find_pin(package, r"nvidia-cudnn(?:-cu\d+)?"):
        return short(pin, 3)
    return _find_soname_version(sonames, r"libcudnn(?:-\w+)?\.so\.(\d+)")


def _add_rocm(needs: Needs, package: Package, sonames: Sequence[str], _mains: Sequence[Library]) -> Needs:
    return replace(needs, cuda=None, rocm=needs.rocm or _find_rocm_version(package, sonames))


def _find_rocm_version(package: Package, sonames: Sequence[str]) -> str | None:
    if label := re.search(r"\+.*?rocm(\d+\.\d+)", package.version):
        return label[1]
    if pin := find_pin(package, r"rocm|rocm-sdk-core"):
        return short(pin)
    return _find_soname_version(sonames, r"libamdhip64(?:-\w+)?\.so\.(\d+)")


def _find_soname_version(sonames: Sequence[str], pattern: str) -> str | None:
    """None unless all the matching sonames agree."""
    found = {short(match[1]) for name in sonames if (match := re.match(pattern, name))}
    if len(found) != 1:
        return None
    return found.pop()


def _add_rocm_kernel_files(needs: Needs, paths: Sequence[str], patterns: Sequence[str]) -> Needs:
    gfx = needs.gfx or kpack_targets(paths, patterns)
    return replace(needs, gfx=gfx, rocblas=needs.rocblas or rocblas_targets(paths))


def rocblas_targets(paths: Iterable[str]) -> tuple[str, ...] | None:
    """The targets of rocBLAS's kernel files, or None if there are none. hipBLASLt's look alike but do not count."""
    files = [path for path in paths if "TensileLibrary" in path and not re.search(r"(?i)hip(blas|sparse)lt/", path)]
    return _list_kernel_file_targets(path.rpartition("/")[2] for path in files) or None


def kpack_targets(paths: Iterable[str], patterns: Iterable[str]) -> tuple[str, ...]:
    """The targets of the kpack archives among `paths` whose names match a library's search patterns."""
    shapes = [pattern.rpartition("/")[2].partition("@GFXARCH@") for pattern in patterns if pattern]

    def is_searched(name: str) -> bool:
        return any(name.startswith(head) and name.endswith(tail) for head, _, tail in shapes)

    archives = [path.rpartition("/")[2] for path in paths if path.endswith(".kpack")]
    return _list_kernel_file_targets(filter(is_searched, archives))


def _list_kernel_file_targets(names: Iterable[str]) -> tuple[str, ...]:
    return sort_targets(found[1] for name in names if (found := _KERNEL_FILE.search(name)))


# A package with code for several devices is read as a build for the first of them.
DEVICE_MARKS: dict[Device, DeviceMarks] = {
    "cuda": DeviceMarks(
        target_prefixes=("sm_", "compute_"),
        vendor_libraries=(
            r"lib(cu(blas|dart|dnn|fft|file|pti|rand|solver|sparse|tensor|dss|inj)"
            r"|nv(jpeg|rtc|JitLink|infer|shmem|perf|comp)|npp|nccl\b|magma)"
        ),
        vendor_folders=("nvidia", "cupti", "third_party/cuda"),
        runtime_packages=("nvidia", "cuda"),
        linked=r"lib(cuda|cudart|cublas|cudnn|cufft|curand|cusolver|cusparse|nvrtc|(c10|torch)_cuda)[-.]",
        torch_libraries=("libtorch_cuda", "libc10_cuda"),
        list_targets=lambda needs: needs.sm + needs.ptx,
        add_toolkit=_add_cuda,
    ),
    "rocm": DeviceMarks(
        target_prefixes=("gfx", SPIRV),
        vendor_libraries=(
            r"lib(rccl\b|roc(blas|fft|rand|solver|sparse|alution|tracer|profiler|m_|m-)"
            r"|hip(blas|fft|rand|solver|sparse|rtc)|amd(hip|_comgr)|hsa-|MIOpen|magma|aotriton)"
        ),
        vendor_folders=(),
        runtime_packages=("rocm", "amd"),
        linked=r"lib(amdhip64|hip_hcc|rocblas|hipblas|MIOpen|hsa-runtime64|(c10|torch)_hip)[-.]",
        torch_libraries=("libtorch_hip", "libc10_hip"),
        list_targets=lambda needs: needs.gfx,
        add_toolkit=_add_rocm,
        add_kernel_files=_add_rocm_kernel_files,
    ),
    "xpu": DeviceMarks(linked=r"lib(c10|torch)_xpu[-.]", torch_libraries=("libtorch_xpu", "libc10_xpu")),
    "mps": DeviceMarks(linked=r"Metal(PerformanceShaders(Graph)?)?$"),
}
# The devices whose builds have no targets that a reader could find.
WITHOUT_TARGETS = ("cpu", *(device for device, marks in DEVICE_MARKS.items() if not marks.target_prefixes))


# The vendors' own libraries, which other packages bundle. They keep a separate kernel for each target.
VENDOR_LIBRARY = re.compile("|".join(marks.vendor_libraries for marks in DEVICE_MARKS.values()))
_VENDOR_FOLDERS = [folder for marks in DEVICE_MARKS.values() for folder in marks.vendor_folders]
_VENDOR_FOLDER = re.compile(rf"(^|/)({'|'.join(_VENDOR_FOLDERS)})/")
_TOOLKIT_IN_NAME = re.compile(r"(cu|cuda|rocm)_?\d+")

_NEARLY_ALL = 0.75  # of the count of the most common target
_STRAY = 0.1  # of the same; also the least share of kernels that a main library has

_SHARED_OBJECT = re.compile(r"\.so(\.\d[\w.]*)?$")
_SUFFIX_SYSTEMS = {".dll": "windows", ".pyd": "windows", ".dylib": "macos"}
_NOT_LOADED = re.compile(r"(^|/)(tests?|include|stubs)/")
_CHOSEN_AT_RUN_TIME = re.compile(r"(?i)avx|hwcaps|x86[-_]64[-_]v\d")
# Every glibc system has these; their versions are judged through the floors.
_BASE_SYSTEM = re.compile(r"(lib(c|m|dl|rt|pthread|util|resolv|mvec|gcc_s|stdc\+\+)|ld-linux[\w-]*|ld64)\.so")
# Every Windows or macOS has these, or Python brings them. A name without a suffix is one of Apple's frameworks.
_OTHER_BASE_SYSTEMS = re.compile(
    r"(api-ms-.*|ext-ms-.*|python3\d*t?|ucrtbase|msvcrt|ntdll|(kernel|user|advapi|shell|ole|oleaut|gdi|crypt|secur|ws2_"
    r"|wsock|comctl|comdlg|netapi|imm|cfgmgr|opengl|wldap)32|bcrypt(primitives)?|ncrypt|dbghelp|imagehlp|iphlpapi"
    r"|psapi|shlwapi|userenv|version|winmm|setupapi|rpcrt4|mswsock|powrprof|pdh|normaliz|dxgi|d3d\d+)\.dll|[^.]+"
)
# What each x86-64 level adds, as /proc/cpuinfo spells it. Source: the x86-64 psABI, "Micro-architecture levels".
_ISA_LEVELS = {
    2: ("cx16", "lahf_lm", "popcnt", "pni", "sse4_1", "sse4_2", "ssse3"),
    3: ("avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "abm", "movbe", "xsave"),
    4: ("avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"),
}


class _Targets(NamedTuple):
    common: frozenset[str]  # those that nearly all kernels of the main libraries have
    partial: frozenset[str]
    mains: tuple[Library, ...]

    def with_prefix(self, prefix: str) -> tuple[str, ...]:
        """The common targets that have the prefix, without it."""
        return sort_targets(target.removeprefix(prefix) for target in self.common if target.startswith(prefix))


def summarise(package: Package, paths: Sequence[str], texts: Texts, found: Sequence[Library]) -> Package:
    """The package with its needs. `paths` names every file of it."""
    system = _find_system(package, found)
    arch = _find_architecture(package, [library for library in found if library.os == system])
    libraries = [library for library in found if library.os == system and library.arch in (arch, UNIVERSAL)]
    own = [library for library in libraries if not is_vendor_file(library.path)] or libraries
    kpacks = tuple(dict.fromkeys(pattern for library in libraries for pattern in library.kpacks))
    declared, targets = parse_declarations(texts), _find_targets(own)

    needs = _add_targets(declared, targets, own, paths, kpacks)
    needs = _add_toolkit(needs, package, libraries, targets)
    needs, evidence = _add_host_needs(needs, libraries)
    if libraries:
        needs = replace(needs, cpu_flags=needs.cpu_flags or parse_cpu_flags(texts))
    needs = _add_linkage(needs, libraries, paths)
    if not needs.torch and not is_framework(texts) and _links_to_torch(needs, libraries):
        needs = replace(needs, torch=_find_torch_version(package))
    is_pure_python = bool(package.tags) and all(tag.endswith("-any") for tag in package.tags)
    if needs.sm or not is_pure_python:
        needs = replace(needs, os=system)
        if arch != UNIVERSAL and not any(tag.endswith(UNIVERSAL) for tag in package.tags):
            needs = replace(needs, cpu_arch=arch)
    needs = replace(needs, python=python_span(package.tags, [library.name for library in libraries]))

    if targets.mains and not (declared.sm or declared.ptx):
        evidence["targets"] = ", ".join(library.path for library in targets.mains[:3])
    if needs.gfx:
        kpacks = ()
    return replace(package, needs=needs, evidence=evidence, kpacks=kpacks)


def may_be_binary(path: str, executable: bool) -> bool:
    """Whether the name is that of a shared object or a program, outside the folders that are never loaded."""
    name = path.rpartition("/")[2]
    if len(name) > 255:  # no file system could hold it
        return False
    program = bool(name) and "." not in name and (executable or "bin/" in path)
    is_library = bool(_SHARED_OBJECT.search(name)) or name.lower().endswith(tuple(_SUFFIX_SYSTEMS))
    return (program or is_library) and not _NOT_LOADED.search(path)


def suits_tags(path: str, tags: Sequence[str]) -> bool:
    """False for a DLL in a wheel for Linux, and the like: some wheels carry the libraries of every system."""
    system = _SUFFIX_SYSTEMS.get("." + path.rpartition(".")[2].lower())
    return system is None or not tags or any(platform.os == system for platform in _list_platforms(tags))


def _list_platforms(tags: Sequence[str]) -> list[Platform]:
    return [platform for tag in tags for platform in platforms_of_tag(tag.rpartition("-")[2])]


def is_vendor_file(path: str) -> bool:
    """Whether a GPU vendor built this file. Its targets say nothing about a package that merely bundles it."""
    return bool(VENDOR_LIBRARY.match(as_soname(path.rpartition("/")[2])) or _VENDOR_FOLDER.search(path))


def highest_version(versions: Iterable[str], prefix: str) -> str | None:
    """The highest of the symbol versions that start with `prefix`: "GLIBC_", "GLIBCXX_" or "CXXABI_"."""
    found = []
    for version in versions:
        if version == "GLIBC_ABI_DT_RELR":
            version = "GLIBC_2.36"
        if match := re.fullmatch(rf"{prefix}(\d+(?:\.\d+)+)", version):
            found.append(match[1])
    return max(found, key=number, default=None)


def _find_system(package: Package, libraries: Sequence[Library]) -> str | None:
    """The operating system that the tags name, or else that of most libraries."""
    counts = Counter(library.os for library in libraries)
    tagged = [platform.os for platform in _list_platforms(package.tags) if platform.os in counts]
    return max(tagged or counts, key=lambda system: (counts[system], system == "linux"), default=None)


def _find_architecture(package: Package, libraries: Sequence[Library]) -> str | None:
    """The CPU of most libraries. Debuggers and launchers bring helpers for other CPUs, which are never loaded here."""
    counts: Counter[str] = Counter()
    for library in libraries:
        counts[library.arch] += library.weight
    if len(counts) > 1:
        del counts[UNIVERSAL]  # those load beside the others
    tagged = [platform.arch for platform in _list_platforms(package.tags) if platform.arch in counts]
    if any(library.os == "macos" for library in libraries):
        tagged = []  # a wheel that was cross-compiled there can keep its builder's tag, and a stray file of its kind
    return max(tagged or counts, key=lambda arch: (counts[arch], arch), default=None)


def _find_targets(libraries: Sequence[Library]) -> _Targets:
    """The targets of the main library for each device. The union of all targets would overstate what runs."""
    with_code = [library for library in libraries if library.code.counts]
    own = [library for library in with_code if not VENDOR_LIBRARY.match(library.linux_name)] or with_code
    mains: list[Library] = []
    for marks in DEVICE_MARKS.values():
        mains += _find_main_libraries([library for library in own if _has_target(library, marks.target_prefixes)])
    common = frozenset(target for library in mains for target in _frequent_targets(library, _NEARLY_ALL))
    some = frozenset(target for library in own for target in _frequent_targets(library, _STRAY))
    return _Targets(common, some - common, tuple({library.path: library for library in mains}.values()))


def _find_main_libraries(libraries: list[Library]) -> list[Library]:
    """The substantial library with the most targets, and its twins for other toolkits (libx_cuda118, libx_cuda126)."""
    if not libraries:
        return []

    def reach(library: Library) -> tuple[int, int]:
        return len(_frequent_targets(library, _NEARLY_ALL)), library.code.counts.total()

    most = max(library.code.counts.total() for library in libraries)
    substantial = [library for library in libraries if library.code.counts.total() >= _STRAY * most]
    family = _TOOLKIT_IN_NAME.sub(r"\1", max(substantial, key=reach).path)
    return [library for library in libraries if _TOOLKIT_IN_NAME.sub(r"\1", library.path) == family]


def _has_target(library: Library, prefixes: tuple[str, ...]) -> bool:
    return any(target.startswith(prefixes) for targets in library.code.counts for target in targets)


def _frequent_targets(library: Library, share: float) -> set[str]:
    """The targets that occur at least `share` times as often as the most common one."""
    tally: Counter[str] = Counter()
    for targets, count in library.code.counts.items():
        tally.update(dict.fromkeys(targets, count))
    most = max(tally.values())
    has_kernels_per_target = VENDOR_LIBRARY.match(library.linux_name) or 2 * most <= library.code.counts.total()
    if has_kernels_per_target:
        return set(tally)
    # Kernels that were written for one chip can outnumber those that all chips run, and must not set the bar.
    general = sum(count for targets, count in library.code.counts.items() if len(targets) > 1)
    single = (targets for targets in library.code.counts if len(targets) == 1)
    if 4 * general >= most and all(target.endswith(("a", "f")) and "sm_" in target for (target,) in single):
        most = min(most, general)
    return {target for target, count in tally.items() if count >= share * most}


def _add_targets(
    declared: Needs, targets: _Targets, own: Sequence[Library], paths: Sequence[str], kpacks: tuple[str, ...]
) -> Needs:
    if declared.device == "cpu" and _find_device(declared, own, ()) == "mps":
        return replace(declared, device="mps")  # no framework declares it
    if declared.device in WITHOUT_TARGETS:
        return declared
    if declared.sm or declared.ptx:
        if declared.unseen and targets.common:
            return replace(declared, ptx=targets.with_prefix("compute_"), unseen=())
        return declared
    gfx = sort_targets(target for target in targets.common if target.startswith(("gfx", SPIRV)))
    needs = replace(
        declared,
        sm=targets.with_prefix("sm_"),
        ptx=targets.with_prefix("compute_"),
        gfx=gfx or kpack_targets(paths, kpacks or ANY_KPACK),
        rocblas=rocblas_targets(paths),
        partial=sort_targets(targets.partial),
    )
    device = declared.device or _find_device(needs, own, kpacks)
    if device in WITHOUT_TARGETS or all(library.code_seen and not library.code.unreadable for library in own):
        return replace(needs, device=device or "cpu", unseen=())
    return replace(needs, device=device, unseen=("targets",))


def _find_device(needs: Needs, own: Sequence[Library], kpacks: tuple[str, ...]) -> Device | None:
    """The device that the package has code for, or else the only one whose libraries it loads."""
    for device, marks in DEVICE_MARKS.items():
        if marks.list_targets(needs) or (kpacks and marks.add_kernel_files):
            return device
    sonames = [as_soname(name) for library in own for name in library.needed]
    linked = [device for device, marks in DEVICE_MARKS.items() if any(map(re.compile(marks.linked).match, sonames))]
    if len(linked) == 1:
        return linked[0]
    return None


def _add_toolkit(needs: Needs, package: Package, libraries: Sequence[Library], targets: _Targets) -> Needs:
    marks = DEVICE_MARKS.get(needs.device or "cpu")
    if marks is None or marks.add_toolkit is None:
        return replace(needs, cuda=None, rocm=None)
    sonames = [as_soname(name) for library in libraries for name in (library.name, *library.needed)]
    return marks.add_toolkit(needs, package, sonames, targets.mains)


def _add_host_needs(needs: Needs, libraries: Sequence[Library]) -> tuple[Needs, dict[str, str]]:
    """Add the C and C++ library versions and the CPU flags. Also returns the file that decided each field."""
    evidence: dict[str, str] = {}

    def find_floor(field: str) -> str | None:
        floors = [(highest_version(each.versions or (), f"{field.upper()}_"), each.path) for each in libraries]
        floor, path = max(floors, key=lambda pair: number(pair[0] or ""), default=(None, ""))
        if floor:
            evidence[field] = path
        return floor

    if floors := [(library.macos, library.path) for library in libraries if library.macos]:
        macos, evidence["macos"] = max(floors, key=lambda pair: number(pair[0]))
        needs = replace(needs, macos=macos)
    if with_stack := [library.path for library in libraries if library.executable_stack]:
        evidence["executable_stack"] = with_stack[0]
    needs = replace(needs, glibc=find_floor("glibc"), executable_stack=bool(with_stack))
    if not any(library.name.startswith("libstdc++") for library in libraries):
        needs = replace(needs, glibcxx=find_floor("glibcxx"), cxxabi=find_floor("cxxabi"))
    if any(library.versions is None for library in libraries):
        needs = replace(needs, unseen=(*needs.unseen, "glibc"))
    return replace(needs, cpu_flags=_find_cpu_flags(libraries)), evidence


def _find_cpu_flags(libraries: Sequence[Library]) -> tuple[str, ...] | None:
    always_loaded = [library for library in libraries if not _CHOSEN_AT_RUN_TIME.search(library.path)] or libraries
    needed = max((library.isa_level for library in always_loaded), default=0)
    return tuple(flag for level, flags in _ISA_LEVELS.items() if level <= needed for flag in flags) or None


def _add_linkage(needs: Needs, libraries: Sequence[Library], paths: Sequence[str]) -> Needs:
    """Add the libraries that the package loads and does not bring, and its C++ ABI."""
    brought = {path.rpartition("/")[2] for path in paths} | {library.soname for library in libraries}
    loaded = {name for library in libraries for name in library.needed} - brought
    if any(library.os != "linux" for library in libraries):  # neither system's names have a case
        lower = {name.lower() for name in brought if name}
        loaded = {name for name in loaded if name.lower() not in lower and not _OTHER_BASE_SYSTEMS.fullmatch(name)}
    needs = replace(needs, libraries=tuple(sorted(name for name in loaded if not _BASE_SYSTEM.match(name))))
    abis = {library.cxx11_abi for library in libraries} - {None}
    if len(abis) == 1:
        needs = replace(needs, cxx11_abi=abis.pop())
    if not all(library.linkage_seen for library in libraries):
        needs = replace(needs, unseen=(*needs.unseen, "libraries"))
    return needs


def _links_to_torch(needs: Needs, libraries: Sequence[Library]) -> bool:
    loads_it = any(as_soname(name).startswith(TORCH_LIBRARIES) for name in needs.libraries)
    return loads_it or any(library.cxx11_abi is not None for library in libraries)


def _find_torch_version(package: Package) -> str | None:
    """From a pin, or from a label such as +cu12torch2.5cxx11abiTRUE or +pt25cu124."""
    if pin := find_pin(package, "torch"):
        return pin
    if label := re.search(r"\+.*?(?:torch(\d)\.(\d+)|(?:pt|torch)(\d)(\d{1,2})(?!\d))", package.version):
        return ".".join(filter(None, label.groups()))
    return None
