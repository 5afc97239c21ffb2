"""Fold a package's declarations and libraries into one `Needs`."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from gpurig.binary import toolkit
from gpurig.binary.declared import declared_needs, in_order, is_framework
from gpurig.binary.elf_file import Library
from gpurig.binary.hip import SPIRV
from gpurig.binary.metadata import Package, python_span
from gpurig.binary.targets import Targets, is_vendors, kpack_targets, package_targets, rocblas_targets
from gpurig.model.needs import Device, Needs

_SHARED_OBJECT = re.compile(r"\.so(\.\d[\w.]*)?$")
_NOT_LOADED = re.compile(r"(^|/)(tests?|include|stubs)/")
_CHOSEN_AT_RUN_TIME = re.compile(r"(?i)avx|hwcaps|x86[-_]64[-_]v\d")
# Every glibc system has these; their versions are judged through the floors.
_BASE_SYSTEM = re.compile(r"(lib(c|m|dl|rt|pthread|util|resolv|mvec|gcc_s|stdc\+\+)|ld-linux[\w-]*|ld64)\.so")
# What each x86-64 level adds, as /proc/cpuinfo spells it. Source: the x86-64 psABI, "Micro-architecture levels".
_ISA_LEVELS = (
    ("cx16", "lahf_lm", "popcnt", "pni", "sse4_1", "sse4_2", "ssse3"),
    ("avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "abm", "movbe", "xsave"),
    ("avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"),
)


def may_be_elf(path: str, executable: bool) -> bool:
    """By its name: a shared object or a program, outside the folders that are never loaded."""
    name = path.rpartition("/")[2]
    if len(name) > 255:  # no file system could hold it
        return False
    program = bool(name) and "." not in name and (executable or "bin/" in path)
    return (program or bool(_SHARED_OBJECT.search(name))) and not _NOT_LOADED.search(path)


def summarise(package: Package, paths: Sequence[str], texts: Mapping[str, str], found: Sequence[Library]) -> Package:
    """`paths` names every file of the package, and `texts` holds its declarations."""
    arch = _architecture(package, found)
    libraries = [library for library in found if library.arch == arch]
    evidence: dict[str, str] = {}
    declared = declared_needs(texts)
    own = [library for library in libraries if not is_vendors(library.path)] or libraries
    targets = package_targets(own)
    kpacks = tuple(dict.fromkeys(pattern for library in libraries for pattern in library.kpacks))
    needs = _with_targets(declared, targets, own, paths, kpacks)
    needs = _with_toolkit(needs, package, libraries, targets)
    needs = _with_host(needs, libraries, evidence)
    needs = _with_environment(needs, package, libraries, paths, framework=is_framework(texts))
    if targets.libraries and not (declared.sm or declared.ptx):
        evidence["targets"] = ", ".join(library.path for library in targets.libraries[:3])
    needs = replace(
        needs,
        cpu_arch=None if package.tags and all(tag.endswith("-any") for tag in package.tags) and not needs.sm else arch,
        python=python_span(package.tags, [library.name for library in libraries]),
    )
    return replace(package, needs=needs, evidence=evidence, kpacks=() if needs.gfx else kpacks)


def _architecture(package: Package, libraries: Sequence[Library]) -> str | None:
    """Debuggers and launchers bring helpers for other CPUs, which are never loaded here."""
    counts = Counter(library.arch for library in libraries)
    tagged = [arch for arch in counts if any(tag.endswith(arch) for tag in package.tags)]
    return max(tagged or counts, key=lambda arch: (counts[arch], arch), default=None)


def _with_targets(
    needs: Needs, targets: Targets, own: Sequence[Library], paths: Sequence[str], kpacks: tuple[str, ...]
) -> Needs:
    def named(prefix: str) -> tuple[str, ...]:
        return in_order([target.removeprefix(prefix) for target in targets.common if target.startswith(prefix)])

    if needs.device == "cpu":
        return needs
    if needs.sm or needs.ptx:
        return replace(needs, ptx=named("compute_"), unseen=()) if needs.unseen and targets.common else needs
    gfx = in_order([target for target in targets.common if target.startswith(("gfx", SPIRV))])
    gfx = gfx or kpack_targets(paths, kpacks or ("@GFXARCH@.kpack",))
    sm, ptx = named("sm_"), named("compute_")
    amd = bool(gfx or kpacks)
    device: Device | None = needs.device or ("cuda" if sm or ptx else "rocm" if amd else None)
    device = device or toolkit.linked_device([name for library in own for name in library.needed])
    complete = all(library.code_seen and not library.code.unreadable for library in own)
    return replace(
        needs,
        device=device or ("cpu" if complete else None),
        sm=sm,
        ptx=ptx,
        gfx=gfx,
        rocblas=rocblas_targets(paths),
        partial=in_order(list(targets.partial)),
        unseen=() if complete else ("targets",),
    )


def _with_toolkit(needs: Needs, package: Package, libraries: Sequence[Library], targets: Targets) -> Needs:
    sonames = [name for library in libraries for name in (library.name, *library.needed)]
    if needs.device == "cuda":
        nvidia = [library for library in targets.libraries if "rocm" not in library.name]
        cuda = needs.cuda or toolkit.cuda_version(package, sonames, nvidia)
        return replace(needs, cuda=cuda, cudnn=needs.cudnn or toolkit.cudnn_version(package, sonames))
    rocm = needs.rocm or toolkit.rocm_version(package, sonames)
    return replace(needs, cuda=None, rocm=rocm if needs.device == "rocm" else None)


def _with_host(needs: Needs, libraries: Sequence[Library], evidence: dict[str, str]) -> Needs:
    def floor(field: str) -> str | None:
        prefix = f"{field.upper()}_"
        top = toolkit.highest((version for library in libraries for version in library.versions or ()), prefix)
        if top is None or (field != "glibc" and any(library.name.startswith("libstdc++") for library in libraries)):
            return None
        evidence[field] = next(each.path for each in libraries if toolkit.highest(each.versions or (), prefix) == top)
        return top

    if stack := [library.path for library in libraries if library.executable_stack]:
        evidence["executable_stack"] = stack[0]
    always = [library for library in libraries if not _CHOSEN_AT_RUN_TIME.search(library.path)] or libraries
    level = max((library.isa_level for library in always), default=0)
    floors_unseen = any(library.versions is None for library in libraries)
    return replace(
        needs,
        glibc=floor("glibc"),
        glibcxx=floor("glibcxx"),
        cxxabi=floor("cxxabi"),
        executable_stack=bool(stack),
        cpu_flags=tuple(flag for added in _ISA_LEVELS[: level - 1] for flag in added) if level > 1 else None,
        unseen=(*needs.unseen, "glibc") if floors_unseen else needs.unseen,
    )


def _with_environment(
    needs: Needs, package: Package, libraries: Sequence[Library], paths: Sequence[str], *, framework: bool
) -> Needs:
    brought = {path.rpartition("/")[2] for path in paths} | {library.soname for library in libraries}
    loaded = {name for library in libraries for name in library.needed} - brought
    outside = sorted(name for name in loaded if not _BASE_SYSTEM.match(name))
    abis = {library.cxx11_abi for library in libraries} - {None}
    linkage_seen = all(library.linkage_seen for library in libraries)
    extends_torch = not framework and (any(name.startswith(("libtorch", "libc10")) for name in outside) or abis)
    return replace(
        needs,
        libraries=tuple(outside),
        torch=needs.torch or (toolkit.torch_version(package) if extends_torch else None),
        cxx11_abi=abis.pop() if len(abis) == 1 else None,
        unseen=needs.unseen if linkage_seen else (*needs.unseen, "libraries"),
    )
