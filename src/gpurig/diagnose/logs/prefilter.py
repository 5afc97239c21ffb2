"""Find which of a thousand literals a block holds, in about one pass over it."""

from collections import defaultdict
from collections.abc import Iterable

_WORD = 8


def _words(text: bytes) -> memoryview:
    return memoryview(text)[: len(text) - len(text) % _WORD].cast("Q")


class Prefilter:
    """Reads the block as 8-byte integers, which a set can sift without a Python loop.

    A literal of 15 bytes or more covers at least one such word wherever it lies, so it is indexed at each of its
    8 alignments, and searched for only when all the words of one alignment occur. Shorter ones are always searched.
    """

    def __init__(self, literals: Iterable[bytes]) -> None:
        self._short: list[bytes] = []
        self._by_first_word: dict[int, list[tuple[bytes, list[int]]]] = defaultdict(list)
        self._known: set[int] = set()
        for literal in set(literals):
            if len(literal) < 2 * _WORD - 1:
                self._short.append(literal)
                continue
            for shift in range(_WORD):
                words = _words(literal[shift:]).tolist()
                self._by_first_word[words[0]].append((literal, words))
                self._known.update(words)

    def present(self, block: bytes) -> list[bytes]:
        seen = self._known.intersection(_words(block))
        likely = {
            literal for word in seen for literal, words in self._by_first_word.get(word, ()) if seen.issuperset(words)
        }
        return [literal for literal in (*likely, *self._short) if literal in block]
