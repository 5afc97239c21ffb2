"""TensorFlow ignores an AMD GPU that is not on a list in XLA's headers, whatever it was compiled for."""

import re
from collections.abc import Sequence
from pathlib import Path

_FOLDERS = ("third_party/xla/xla", "tensorflow/compiler/xla", "tensorflow")
_HEADERS = ("stream_executor/rocm/rocm_compute_capability.h", "stream_executor/device_description.h")
_LIST = re.compile(r"(kSupportedGfxVersions\[\]\s*=?\s*\{|[ >]supported_gfx_versions\(\)[^{;]*\{\s*return \{)([^}]*)")


def accept_gpus(tree: Path, targets: Sequence[str]) -> list[str]:
    """Gives the targets that had to be added. Old releases have no list."""
    added: list[str] = []

    def extend(found: re.Match[str]) -> str:
        missing = [target for target in targets if f'"{target}"' not in found[2]]
        added.extend(missing)
        return found[1] + "".join(f'"{target}", ' for target in missing) + found[2]

    for header in (tree / folder / name for folder in _FOLDERS for name in _HEADERS):
        if header.is_file() and (new := _LIST.sub(extend, old := header.read_text(encoding="utf-8"))) != old:
            header.write_text(new, encoding="utf-8")
    return list(dict.fromkeys(added))
