"""Find the signatures' messages in the blocks of a log, and keep a bounded number of them."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, cached_property
from itertools import islice

from msgspec import Struct

from gpurig.catalog.causes import signatures
from gpurig.diagnose.logs import templates
from gpurig.diagnose.logs.prefilter import Prefilter

# Distinct values of one wording. Past this the oldest half stays and the rest rolls, since failures come last.
_KEPT = 32
_MATCHES_PER_BLOCK = 2000
_EVIDENCE_MARGIN = 160
# IPython and rich print numbered source around the failing line; a message quoted there was never raised.
_QUOTED_SOURCE = re.compile(rb"""\s*\d{1,5} (?:\s*f?["']|.*\b(?:raise|warn|print|assert|if|msg)\b.*["'])""")


class Hit(Struct, frozen=True):
    signature: str
    position: int
    fields: dict[str, str]
    line: str


class _Wording(Struct, frozen=True):
    signature: str
    text: str
    other_literals: tuple[bytes, ...]


@cache
def _index() -> tuple[Prefilter, dict[bytes, list[_Wording]]]:
    by_literal = defaultdict(list)
    for name, signature in signatures().items():
        for message in signature.messages:
            for english in templates.wordings(message):
                for text in templates.translated(english):
                    longest, *others = templates.literals(text)
                    by_literal[longest].append(_Wording(name, text, tuple(others)))
    return Prefilter(by_literal), by_literal


class _Block:
    def __init__(self, text: bytes) -> None:
        self.text = text
        self.squashed = templates.squash(text)

    @cached_property
    def lines(self) -> tuple[bytes, bytes]:
        return self.text, self.text.lower()

    @cached_property
    def unwrapped(self) -> tuple[bytes, bytes]:
        """For a terminal that broke lines in the middle of words."""
        joined = re.sub(rb"\n[ \t]*", b"", self.text)
        return joined, joined.lower()


class Scanner:
    def __init__(self) -> None:
        self._found: dict[_Wording, dict[tuple[bytes, ...], Hit]] = defaultdict(dict)
        self._offset = 0

    @property
    def hits(self) -> list[Hit]:
        found = (hit for hits in self._found.values() for hit in hits.values())
        return sorted(found, key=lambda hit: (hit.position, hit.signature, hit.line))

    def scan(self, text: bytes) -> None:
        prefilter, by_literal = _index()
        block = _Block(text)
        for literal in prefilter.present(block.squashed):
            for wording in by_literal[literal]:
                settled = () in self._found[wording]  # it has no fields, so a repeat says nothing new
                if not settled and all(other in block.squashed for other in wording.other_literals):
                    self._collect(wording, block)
        self._offset += len(text)

    def _collect(self, wording: _Wording, block: _Block) -> None:
        kept = self._found[wording]
        for text, match in _matches(templates.pattern(wording.text), block):
            if match.groups() in kept or _is_quoted_source(text, match.start()):
                continue
            if len(kept) >= _KEPT:
                del kept[list(kept)[_KEPT // 2]]
            fields = {name: _words(text[match.start(name) : match.end(name)]) for name in match.re.groupindex}
            kept[match.groups()] = Hit(wording.signature, self._offset + match.start(), fields, _around(text, match))


def _matches(pattern: re.Pattern[bytes], block: _Block) -> Iterator[tuple[bytes, re.Match[bytes]]]:
    text, lower = block.lines if pattern.search(block.lines[1]) else block.unwrapped
    return ((text, match) for match in islice(pattern.finditer(lower), _MATCHES_PER_BLOCK))


def _line_start(text: bytes, position: int) -> int:
    earliest = max(0, position - _EVIDENCE_MARGIN)
    return max(earliest, text.rfind(b"\n", earliest, position) + 1)


def _is_quoted_source(text: bytes, position: int) -> bool:
    return bool(_QUOTED_SOURCE.match(text, _line_start(text, position), position))


def _around(text: bytes, match: re.Match[bytes]) -> str:
    """The line that holds the match, cut short where it runs on."""
    start, last = _line_start(text, match.start()), match.start() + len(match[0].rstrip())
    rest, ended, _ = text[last : last + _EVIDENCE_MARGIN].partition(b"\n")
    lead = text[start : match.start()]
    # Cut at whole words: half of an address would hide its password from redaction.
    if start and text[start - 1 : start] != b"\n":
        lead = "…".encode() + lead.partition(b" ")[2]
    if not ended and last + len(rest) < len(text):
        rest = rest.rpartition(b" ")[0] + "…".encode()
    return _words(lead + text[match.start() : last] + rest)


def _words(text: bytes) -> str:
    return " ".join(text.decode(errors="ignore").split())
