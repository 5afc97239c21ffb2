"""Find which of some thousand literals a block holds, in about two passes over it."""

from collections import defaultdict
from collections.abc import Iterable


class _Sieve:
    """Reads a block as integers of one width, which a set can sift without a Python loop.

    A literal of 2 * width - 1 bytes covers at least one such word wherever it lies. So it is indexed at each
    alignment, and is worth searching for only when all the words of one alignment occur.
    """

    def __init__(self, width: int) -> None:
        self.width = width
        self._by_first_word: dict[int, list[tuple[bytes, list[int]]]] = defaultdict(list)
        self._known: set[int] = set()

    def add(self, literal: bytes) -> None:
        for shift in range(self.width):
            words = self._words(literal[shift:]).tolist()
            self._by_first_word[words[0]].append((literal, words))
            self._known.update(words)

    def likely(self, block: bytes) -> set[bytes]:
        seen = self._known.intersection(self._words(block))
        return {
            literal for word in seen for literal, words in self._by_first_word.get(word, ()) if seen.issuperset(words)
        }

    def _words(self, text: bytes) -> memoryview:
        whole = memoryview(text)[: len(text) - len(text) % self.width]
        return whole.cast("Q") if self.width == 8 else whole.cast("I")


class Prefilter:
    def __init__(self, literals: Iterable[bytes]) -> None:
        self._sieves = (_Sieve(8), _Sieve(4))
        self._too_short: list[bytes] = []
        for literal in literals:
            if sieve := next((one for one in self._sieves if len(literal) >= 2 * one.width - 1), None):
                sieve.add(literal)
            else:
                self._too_short.append(literal)

    def present(self, block: bytes) -> list[bytes]:
        likely = [literal for sieve in self._sieves for literal in sieve.likely(block)]
        return [literal for literal in (*likely, *self._too_short) if literal in block]
