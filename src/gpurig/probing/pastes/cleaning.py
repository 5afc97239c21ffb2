"""Undo what terminals, mail programs and web pages do to pasted text."""

import html
import re

_LONGEST_LINE = 6000  # a flags line is under half of this; the cap keeps every pattern's work linear in the text
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_TAGS = re.compile(r"(?i)</?(?:pre|code|details|summary|p|b|font|span)\b[^<>\n]{0,200}>")
_QUOTING = re.compile(r"^(?: {0,3}> ?)+")
_LOOKALIKES = str.maketrans("\xa0\u2007\u202f\u3000│┃：“”", '    ||:""', "\0\u200b\ufeff`™®")


def cleaned(text: str) -> str:
    text = _TAGS.sub("", re.sub(r"(?i)<br ?/?>", "\n", _TERMINAL_CODES.sub("", text)))
    text = re.sub(r"&(?:nbsp|amp|lt|gt|quot|#\d{2,4});", lambda entity: html.unescape(entity[0]), text)
    text = re.sub(r"\\(?=[_|*\[\]])|(?<!\*)\*\*(?!\*)", "", text.translate(_LOOKALIKES))  # Markdown's escapes and bold
    # A terminal that pads each line to its width may lose the line breaks.
    lines = re.sub(r" {100,}", "\n", text).split("\n")
    return "\n".join(filter(None, (_QUOTING.sub("", line[:_LONGEST_LINE]).rstrip() for line in lines)))
