"""The values that a finding can quote: the log's own, and those that follow from them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from gpurig.catalog.cuda import toolkit, toolkits
from gpurig.diagnose.logs.scanner import Hit
from gpurig.model.versions import number, within
from gpurig.model.wording import listed

_MOST_LISTED = 5
_LISTED = ("library", "package", "sm", "gfx")
_FLOORS = ("glibc", "glibcxx", "cxxabi")  # of several, only the highest matters


def values_of(hits: Sequence[Hit], context: Mapping[str, str]) -> dict[str, str]:
    seen: dict[str, list[str]] = defaultdict(list)
    for hit in hits:
        for name, value in hit.fields.items():
            if value not in seen[name]:
                seen[name].append(value)
    values = {**context, **{name: _merged(name, found) for name, found in seen.items()}}
    for name in ("have", "need"):
        if as_tuple := values.get(f"{name}_tuple"):
            values[name] = as_tuple.replace(" ", "").replace(",", ".")
    if "glibc_tag" in values:
        values["host_glibc"] = values["glibc_tag"].replace("_", ".")
    if "cuda_code" in values:  # as cuDriverGetVersion gives it: 11040 is 11.4
        major, rest = divmod(int(values["cuda_code"]), 1000)
        values["driver_cuda"] = f"{major}.{rest // 10}"
    if "cuda" in values and (needed := toolkit(values["cuda"])):
        values["cuda_driver"] = needed.paired
    sm = "".join(filter(str.isdigit, next(iter(seen["sm"] or seen["cc"]), "")))
    if sm and (span := _toolkits_for(sm)):
        values["sm_cuda"] = span
    return values


def _toolkits_for(sm: str) -> str | None:
    serving = [row for row in toolkits() if within(sm, row.sm)]
    if not serving or len(serving) == len(toolkits()):
        return None
    if serving[-1] is toolkits()[-1]:
        return f"CUDA {serving[0].version} or newer"
    return f"CUDA {serving[-1].version} or older"


def _merged(name: str, found: list[str]) -> str:
    if name in _FLOORS:
        return max(found, key=number)
    if name not in _LISTED:
        return found[0]
    return listed(found if len(found) <= _MOST_LISTED else [*found[:_MOST_LISTED], "others"])
