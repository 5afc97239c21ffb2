"""Put the root cause first, and fold what merely follows from it underneath."""

from collections import defaultdict
from collections.abc import Sequence
from typing import get_args

from msgspec import Struct
from msgspec.structs import replace

from gpurig.catalog.causes import Strength, causes, signatures
from gpurig.diagnose.logs import advice, local
from gpurig.diagnose.logs.meaning import Meaning, clues, context, meaning
from gpurig.diagnose.logs.scanner import Hit
from gpurig.model.findings import Finding, Severity
from gpurig.model.machine import Machine

_LINES_OF_EVIDENCE = 4


class _Suspect(Struct):
    meaning: Meaning
    hits: list[Hit]  # those that have this meaning
    lines: list[str]  # and the lines of all that point to its cause


def rank(hits: Sequence[Hit], machine: Machine | None) -> tuple[Finding, ...]:
    known = clues(hits)
    if machine and not _is_clear(hits, known):
        known |= local.clues(machine)
    suspects = _suspects(hits, known)
    elsewhere = context(hits)
    findings: list[Finding] = []
    while suspects:
        suspect = next((one for one in suspects if not any(_explains(other, one) for other in suspects)), suspects[0])
        # A guess or a symptom that this cause accounts for is no finding of its own.
        folded = [one for one in suspects if _explains(suspect, one) and one.meaning.strength != "sure"]
        suspects = [one for one in suspects if one is not suspect and one not in folded]
        lines = _distinct(suspect.lines)
        results = [line for line in _distinct([one.lines[0] for one in folded]) if line not in lines]
        evidence = (*lines, *(f"As a result: {line}" for line in results))
        findings.append(advice.finding(suspect.meaning, suspect.hits, evidence, elsewhere, machine))
    return tuple(sorted(findings, key=lambda finding: get_args(Severity).index(finding.severity)))


def _is_clear(hits: Sequence[Hit], known: set[str]) -> bool:
    """A log that names its cause is taken at its word, whatever machine it is read on."""
    meant = filter(None, (meaning(hit, known) for hit in hits))
    return any(one.severity == "error" and one.strength == "sure" and not one.rivals for one in meant)


def _suspects(hits: Sequence[Hit], known: set[str]) -> list[_Suspect]:
    """One for each cause, the gravest and surest first, then in the log's order."""
    by_meaning = defaultdict(list)
    bug_at = max((hit.position for hit in hits if signatures()[hit.signature].clue == "program-error"), default=-1)
    for hit in hits:
        if meant := meaning(hit, known):
            # The program outlived a vague complaint and then met a bug of its own.
            outlived = meant.severity == "error" and (meant.strength == "symptom" or bool(meant.rivals))
            by_meaning[replace(meant, severity="warning") if outlived and hit.position < bug_at else meant].append(hit)
    suspects: dict[object, _Suspect] = {}
    for meant in sorted(by_meaning, key=_weight):
        # Each harmless message has a reason of its own for being so.
        key = meant if meant.severity == "note" else meant.cause
        suspect = suspects.setdefault(key, _Suspect(meant, by_meaning[meant], []))
        suspect.lines += [hit.line for hit in by_meaning[meant]]
    return list(suspects.values())


def _weight(meant: Meaning) -> tuple[int, int]:
    return get_args(Severity).index(meant.severity), get_args(Strength).index(meant.strength)


def _explains(root: _Suspect, result: _Suspect) -> bool:
    """Whether `result` follows from `root`. A guess never displaces something surer, nor a warning an error."""
    if root is result or _weight(root.meaning) > _weight(result.meaning):
        return False
    if result.meaning.strength == "symptom" and root.meaning.strength != "symptom":
        return root.meaning.severity == "error" or result.meaning.cause in causes()[root.meaning.cause].explains
    return result.meaning.cause in (*causes()[root.meaning.cause].explains, *_guessed(root, result))


def _guessed(root: _Suspect, result: _Suspect) -> tuple[str, ...]:
    """A message with several causes is settled by a surer message that names one of them."""
    settled = root.meaning.cause in result.meaning.rivals and _weight(root.meaning) < _weight(result.meaning)
    return (result.meaning.cause,) if settled else ()


def _distinct(lines: Sequence[str]) -> list[str]:
    kept: list[str] = []
    for line in lines:
        if len(kept) < _LINES_OF_EVIDENCE and not any(line[:120] in other or other[:120] in line for other in kept):
            kept.append(line)
    return kept
