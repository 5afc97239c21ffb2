"""Hatch's build hook: put a JSON copy of each catalog table into the wheel, since parsing TOML slows every start."""

import json
import tempfile
import tomllib
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CatalogAsJson(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.scratch = tempfile.TemporaryDirectory()
        if version == "editable":  # a copy would hide the checkout's edits
            return
        source = Path(self.root, "src")
        for number, table in enumerate(sorted(source.glob("gpurig/catalog/data/**/*.toml"))):
            copy = Path(self.scratch.name, str(number))
            copy.write_text(json.dumps(tomllib.loads(table.read_text(encoding="utf-8")), default=str))
            build_data["force_include"][str(copy)] = f"{table.relative_to(source)}.json"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.scratch.cleanup()
