"""Find the fat binaries and bundles in a library."""

from collections import Counter
from collections.abc import Callable

from gpurig.binary import fatbin, hip, limits
from gpurig.binary.data import Data
from gpurig.binary.elf import Section
from gpurig.binary.limits import MalformedError
from gpurig.model.versions import number

_READERS = {
    fatbin.MAGIC: fatbin.read_fatbin,
    hip.PLAIN_MAGIC: hip.read_plain,
    hip.COMPRESSED_MAGIC: hip.read_compressed,
}
_OWN_SECTIONS = (".nv_fatbin", "__nv_relfatbin", ".hip_fatbin")
_SHARED_SECTIONS = (".rodata", ".lrodata", ".data")  # where TensorFlow and generated kernels keep theirs
_LONGEST_MAGIC = len(hip.PLAIN_MAGIC)
_SMALLEST_STEP, _LARGEST_STEP = 8 << 10, 256 << 10


class GpuCode:
    """How many of a library's fat binaries have each set of targets."""

    def __init__(self) -> None:
        self.counts: Counter[frozenset[str]] = Counter()
        self.cuda: str | None = None
        self.unreadable = 0
        self._starts = 0

    def scan_sections(self, data: Data, sections: list[Section]) -> None:
        by_name = {section.name: section for section in sections}
        for name in (*_OWN_SECTIONS, *_SHARED_SECTIONS):
            if section := by_name.get(name):
                end = limits.at_most(section.offset + section.size, data.size, f"the end of {name}")
                self.scan(data, section.offset, end, expected=name in _OWN_SECTIONS)

    def scan(
        self, data: Data, at: int, end: int, *, expected: bool = False, enough: Callable[[], bool] = lambda: False
    ) -> bool:
        """Whether it reached the end. Unless code is `expected` here, a start that does not parse is chance."""
        step = _SMALLEST_STEP
        while at < end:
            if enough():
                return False
            window = data.read(at, min(step + _LONGEST_MAGIC, end - at))
            hits = [(index, magic) for magic in _READERS if 0 <= (index := window.find(magic)) < step]
            if hits:
                index, magic = min(hits)
                at, step = self._read_one(data, at + index, magic, expected), _SMALLEST_STEP
            else:
                at, step = at + step, min(2 * step, _LARGEST_STEP)
        return True

    def _read_one(self, data: Data, at: int, magic: bytes, expected: bool) -> int:
        self._starts = limits.at_most(self._starts + 1, limits.FAT_BINARIES, "the number of fat binaries")
        try:
            kernels = _READERS[magic](data, at)
        except MalformedError:
            self.unreadable += expected
            return at + len(magic)
        if kernels.targets:
            self.counts[kernels.targets] += 1
        self.cuda = max(self.cuda, kernels.cuda, key=lambda version: number(version or ""))
        return kernels.end
