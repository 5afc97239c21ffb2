"""JSON as people type it: with comments, trailing commas, other quotes and bare keys. Numbers keep their digits."""

import json
import re

_PIECES = re.compile(
    r"""(?P<string>"(?:[^"\\\n]|\\.)*+")
    | (?P<comment>//[^\n]*|\#[^\n]*|/\*.*?(?:\*/|\Z))
    | (?P<quoted>'[^'\n]*+'|[“”„][^“”„\n]*+[“”"]|[‘’][^‘’\n]*+[‘’])
    | (?P<bare>[\w$][\w.+-]*+)
    | (?P<space>[^\S\n\x20]|[\u200b\ufeff])""",
    re.DOTALL | re.VERBOSE,
)
_TRAILING_COMMA = re.compile(r'("(?:[^"\\\n]|\\.)*+")|,(?=\s*+[\]}])')
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}


class Pairs(list[tuple[str, object]]):
    """An object's members in order, so that a repeated key can be noticed."""


def _mended(piece: re.Match[str]) -> str:
    """Line breaks are kept, so that an error names the right line."""
    match piece.lastgroup:
        case "string":
            return piece[0]
        case "quoted":
            return json.dumps(piece[0][1:-1])
        case "bare":
            return _CONSTANTS.get(piece[0].lower()) or json.dumps(piece[0])
    return " " + "\n" * piece[0].count("\n")


def loads(text: str) -> object:
    """Every number comes back as text, since 20.10 is not 20.1. Raises `json.JSONDecodeError`."""
    mended = _TRAILING_COMMA.sub(lambda found: found[1] or " ", _PIECES.sub(_mended, text))
    return json.loads(mended, object_pairs_hook=Pairs, strict=False)


def looks_like_object(text: str) -> bool:
    """Whether the text, after any comments, opens a JSON object, or a list of them."""
    return bool(re.match(r"(?:\s|(?://|#)[^\n]*+|/\*.*?\*/)*+(?:\[\s*+)?\{", text[:20_000], re.DOTALL))
