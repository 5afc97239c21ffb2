"""Word a finding: fill in the versions and targets, list the rival causes, add what the machine says."""

import re
from collections.abc import Mapping, Sequence

from gpurig.catalog.causes import causes
from gpurig.diagnose.logs import local
from gpurig.diagnose.logs.meaning import Meaning
from gpurig.diagnose.logs.scanner import Hit
from gpurig.diagnose.logs.values import values_of
from gpurig.model.findings import Finding
from gpurig.model.machine import Machine

_OPTIONAL = re.compile(r"\[\[(.*?)\]\]")
_FIELD = re.compile(r"\{(\w+)(?::([^{}]*))?\}")


def finding(
    meant: Meaning, hits: Sequence[Hit], lines: tuple[str, ...], context: Mapping[str, str], machine: Machine | None
) -> Finding:
    values = values_of(hits, context)
    cause = causes()[meant.cause]
    fix = [fill(meant.fix, values)]
    if machine and meant.severity != "note":
        lines += local.facts(cause, machine, values)
        fix += local.remedies(cause, machine)
    if meant.rivals:
        fix.append(f"This message has several causes. To confirm this one: {cause.tell} Otherwise, likeliest first:")
        for place, name in enumerate(meant.rivals, 1):
            fix.append(f"  {place}. {causes()[name].title} [{name}]. {causes()[name].tell}")
    return Finding(meant.cause, meant.severity, fill(meant.summary, values), lines, "\n".join(fix))


def fill(text: str, values: Mapping[str, str], unknown: str = "unknown") -> str:
    """`{name:fallback}` is a value; a part in `[[ ]]` is left out unless the log gave all of its values."""

    def optional(part: re.Match[str]) -> str:
        return part[1] if all(name in values for name, _ in _FIELD.findall(part[1])) else ""

    return _FIELD.sub(lambda field: values.get(field[1], field[2] or unknown), _OPTIONAL.sub(optional, text))
