"""Make a wheel load a library of its own ahead of the system's, however Python is started."""

from pathlib import Path

_HOOK = '''"""Written by gpurig: loads a library of this wheel before anything can load the system's of that name."""
import os
import sys

LIBRARY = {library!r}
BEFORE = {before!r}


def load():
    import ctypes

    try:
        ctypes.CDLL(os.path.basename(LIBRARY), os.RTLD_NOLOAD)
    except OSError:
        ctypes.CDLL(os.path.join(os.path.dirname(os.path.abspath(__file__)), LIBRARY))


class BeforeImport:
    def find_spec(self, name, path=None, target=None):
        if name in BEFORE:
            load()


if BEFORE:
    sys.meta_path.insert(0, BeforeImport())
else:
    load()
'''


def add_preload(tree: Path, name: str, library: str, before: tuple[str, ...] = ()) -> None:
    """`library` counts from the wheel's top. It loads before the first import of one of `before`, or else at start."""
    module = f"_{name}_preload"
    (tree / f"{module}.py").write_text(_HOOK.format(library=library, before=before), encoding="utf-8")
    (tree / f"{module}.pth").write_text(f"import {module}\n", encoding="utf-8")
