"""lscpu in any language, and /proc/cpuinfo."""

import re
from collections.abc import Iterator
from itertools import pairwise

from gpurig.model.machine import Cpu, Machine
from gpurig.probing.merge import View
from gpurig.probing.pastes.sightings import first

# The label is translated, but each architecture's list always opens with the same flag.
_FLAGS = re.compile(r"(?m)^(?P<line>(?:[^:\n]{1,40}:)?[ \t]*+(?P<flags>(?:fpu (?:vme|de|tsc)|fp asimd) .*))")
_CONTINUATION = re.compile(r"\n([ \t]*+[a-z0-9_][a-z0-9_ .…]*+)(?=\n|$)")
_CUT = re.compile(r"\.\.\.|…|[>$\]]$")
# Enough of the kernel's flags to tell a break inside a word from a break between two.
_KNOWN = frozenset(
    """mmx mmxext fxsr sse sse2 pni ssse3 sse4_1 sse4_2 sse4a cx8 cx16 cmov popcnt lahf_lm lm movbe aes xsave xsaveopt
    avx f16c fma fma4 abm bmi1 bmi2 avx2 avx_vnni adx rdrand rdseed pclmulqdq sha_ni hypervisor smep smap erms fsgsbase
    ss ht tm tm2 syscall nx pdcm pcid xtpr x2apic tsc tsc_deadline_timer avx512f avx512dq avx512cd avx512bw avx512vl
    avx512_vnni avx512_bf16 avx512_fp16 avx512ifma avx512vbmi amx_bf16 amx_tile amx_int8 arat vmmcall""".split()  # noqa: SIM905
)
_WHEELS_ASK_FOR = {"sse4_2", "avx", "avx2", "fma"}


def read(text: str) -> Iterator[View]:
    cores = first(r"^ *CPU\(s\): +(\d{1,5})$", text)
    name = first(r"^ *(?:Model name|model name|型号名称)[ \t]*:[ \t]+(\S.*)", text)
    flags = _FLAGS.search(text)
    arch = first(r"^ *(?:Ar[cq]\w+|架构|アーキテクチャ|Архитектура) *: *(x86_64|aarch64|ppc64le|s390x|i686)$", text)
    cpu = Cpu(
        arch=arch,
        flags=_flags(flags, text) if flags else None,
        name=" ".join(name.split()) if name and (arch or flags or "vendor_id" in text) else None,
        cores=int(cores) if cores else None,
    )
    memory = first(r"^MemTotal: +(\d{1,12}) kB", text)
    if cpu != Cpu() or flags or memory:
        yield View(Machine(cpu=cpu, memory_bytes=int(memory) * 1024 if memory else None))


def _flags(start: re.Match[str], text: str) -> tuple[str, ...] | None:
    lines, end = [start["line"]], start.end()
    while len(lines) < 200 and (more := _CONTINUATION.match(text, end)) and _continues(more[1], lines):
        lines.append(more[1])
        end = more.end()
    listed = _unwrapped(lines)[start.start("flags") - start.start() :]
    # Whatever is not a flag ends the list, and the test below then finds it short.
    flags = tuple(dict.fromkeys(re.split(r"[^a-z0-9_ \t]", listed)[0].split()))
    if flags[0] == "fp" or _WHEELS_ASK_FOR.issubset(flags):
        return flags
    return None if _CUT.search(listed) or not _reaches_its_end(flags) else flags


def _continues(line: str, lines: list[str]) -> bool:
    """Not the next command, or a sentence."""
    return (
        line[0] in " \t" or "_" in line or not _KNOWN.isdisjoint(line.split()) or len(lines[-1]) == len(lines[0]) > 200
    )


def _unwrapped(lines: list[str]) -> str:
    """Terminals and some versions of lscpu break a line at a column; other versions break it between words."""
    width = max(map(len, lines))
    indent = min((len(line) - len(line.lstrip()) for line in lines[1:]), default=0)
    at_column = len(lines) > 2 and all(len(line) >= width - 1 for line in lines[:-1])
    joined = lines[0]
    for above, below in pairwise(lines):
        head, tail = above.split()[-1], below.split()[0]
        if head + tail in _KNOWN:
            inside_word = not (head in _KNOWN and tail in _KNOWN)
        else:
            cut_at_column = at_column and len(above) == width and below[indent] != " "
            whole_word = any(len(word) > 2 and word in _KNOWN for word in (head, tail))
            inside_word = (cut_at_column and not whole_word) or bool(re.match(r"_|\d(?!dnow)", tail))
        joined += ("" if inside_word else " ") + below.strip()
    return joined


def _reaches_its_end(flags: tuple[str, ...]) -> bool:
    """The kernel prints flags in a fixed order, so a late one shows that AVX, or AVX2, was not merely cut off."""
    late = ("avx2", "smep", "erms", "xsaveopt", "arat") if "avx" in flags else ("lahf_lm", "hypervisor")
    return any(flag in flags for flag in late)
