"""A signature's message is a template, not a regular expression: every repeat in it is bounded.

`{name}` is a field, `{a|b}` either wording, `…` a short stretch of anything, and `^` and `$` the ends of a line.
Case, quotes and the amount of white space never matter.
"""

import re
from collections.abc import Iterator
from functools import cache

from gpurig.catalog.causes import fields, translations

GAP = 240
_CHOICE = re.compile(r"\{((?:[^{}|]|\{\w+\})*(?:\|(?:[^{}|]|\{\w+\})*)+)\}")
_SLOT = re.compile(r"(\{\w+\}|…|^\^|\$$)")
_IGNORED = b" \t\n\r\f\v'\"`"
_FOLD_CASE = bytes(range(256)).lower()
_SKIP = r"""[\s'"`]{0,80}+"""
_MARKS = {"…": rf"(?s:.{{0,{GAP}}}?)", "^": r"^[ \t]{0,80}+", "$": r"[ \t]{0,80}+$"}


def wordings(template: str) -> Iterator[str]:
    """The template once for each of its choices."""
    if not (choice := _CHOICE.search(template)):
        yield template
        return
    for option in choice[1].split("|"):
        yield from wordings(template[: choice.start()] + option + template[choice.end() :])


def translated(wording: str) -> Iterator[str]:
    yield wording
    for english, others in translations().items():
        if english in wording:
            yield from (wording.replace(english, other) for other in others)


def squash(text: bytes) -> bytes:
    """Text in the form that survives wrapping and requoting."""
    return text.translate(_FOLD_CASE, _IGNORED)


def literals(wording: str) -> list[bytes]:
    """What a squashed text must hold for the wording to match, the longest first."""
    return sorted(filter(None, (squash(part.encode()) for part in _SLOT.split(wording)[::2])), key=len, reverse=True)


@cache
def pattern(wording: str) -> re.Pattern[bytes]:
    """For lower-case text."""
    parts = []
    for index, part in enumerate(_SLOT.split(wording)):
        if index % 2 == 0:
            words = re.split(r"""[\s'"`]+""", part.encode().lower().decode())
            parts.append(_SKIP.join(map(re.escape, words)))
        else:
            parts.append(_MARKS.get(part) or f"(?P<{part[1:-1]}>{fields()[part[1:-1]].pattern})")
    return re.compile("".join(parts).removeprefix(_SKIP).encode(), re.MULTILINE)


def example(wording: str) -> str:
    """The message as a program would print it, with sample values."""
    filled = re.sub(r"\{(\w+)\}", lambda field: fields()[field[1]].example, wording)
    return filled.removeprefix("^").removesuffix("$")
