"""The base of every curated row."""

from typing import Literal

from msgspec import Struct

# measured: read from the package itself. documented: the vendor's text or source. inferred: concluded from
# sourced facts. reported: a third party says so. unverified: no source was opened.
Basis = Literal["measured", "documented", "inferred", "reported", "unverified"]


class Sourced(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    source: str
    basis: Basis = "documented"
