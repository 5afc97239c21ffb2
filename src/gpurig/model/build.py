"""A build from source, as a plan holds it."""

from msgspec import Struct


class Build(Struct, frozen=True, kw_only=True):
    name: str
    version: str
    targets: tuple[str, ...] = ()
    march: str | None = None
    tools: dict[str, str] = {}
