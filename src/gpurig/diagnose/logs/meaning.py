"""Decide what each message means, given the rest of the log and the machine."""

import re
from collections.abc import Sequence

from msgspec import Struct

from gpurig.catalog.causes import Reading, Strength, causes, signatures
from gpurig.diagnose.logs.scanner import Hit
from gpurig.model.findings import Severity


class Meaning(Struct, frozen=True):
    cause: str
    severity: Severity
    strength: Strength
    summary: str
    fix: str
    rivals: tuple[str, ...]


def clues(hits: Sequence[Hit]) -> set[str]:
    return {clue for hit in hits if (clue := signatures()[hit.signature].clue)}


def context(hits: Sequence[Hit]) -> dict[str, str]:
    """The fields of the clues: what the log says elsewhere about versions and targets."""
    return {name: value for hit in hits if signatures()[hit.signature].clue for name, value in hit.fields.items()}


def meaning(hit: Hit, known: set[str]) -> Meaning | None:
    """None for a message that only gives context."""
    signature = signatures()[hit.signature]
    reading = next((one for one in signature.reading if _applies(one, hit, known)), Reading())
    if not (name := reading.cause or signature.cause):
        return None
    cause = causes()[name]
    if name != signature.cause:
        # The signature's own advice is about another cause.
        return Meaning(
            name,
            reading.severity or cause.severity,
            reading.strength or signature.strength,
            reading.summary or f"{cause.title}.",
            reading.fix or cause.fix,
            reading.rivals or (),
        )
    return Meaning(
        name,
        reading.severity or signature.severity or cause.severity,
        reading.strength or signature.strength,
        reading.summary or signature.summary or f"{cause.title}.",
        reading.fix or signature.fix or cause.fix,
        signature.rivals if reading.rivals is None else reading.rivals,
    )


def _applies(reading: Reading, hit: Hit, known: set[str]) -> bool:
    return all(_holds(condition, known) for condition in reading.when) and all(
        re.fullmatch(pattern, hit.fields.get(name, ""), re.IGNORECASE) for name, pattern in reading.where.items()
    )


def _holds(condition: str, known: set[str]) -> bool:
    if condition.startswith("!"):
        return known.isdisjoint(condition[1:].split("|"))
    return not known.isdisjoint(condition.split("|"))
