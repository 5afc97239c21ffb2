"""The CPython interpreters that an environment could be made from. None of them is run."""

import os
import re
import sys
from collections.abc import Iterator

from gpurig.host.files import Files
from gpurig.model.machine import Python
from gpurig.model.versions import number

_SYSTEM_FOLDERS = ("/usr/local/bin", "/usr/bin", "/bin")
_CONDA_NAMES = ("miniforge3", "miniconda3", "anaconda3", "mambaforge", "micromamba", "conda")
_EXECUTABLE = re.compile(r"python(3\.\d+)m?")


def read_pythons(files: Files) -> tuple[Python, ...] | None:
    """The newest first. Among those of one minor version, PATH's order is kept."""
    if not files.names("/usr"):
        return None
    candidates = (
        files.real(f"{folder}/{name}")
        for folder in dict.fromkeys(map(files.real, filter(files.exists, _folders(files))))
        for name in files.names(folder, "python3") or ()
        if name == "python3" or _EXECUTABLE.fullmatch(name)
    )
    # Before 3.8, python3.6 and python3.6m are two names of one file.
    paths = dict.fromkeys(path[:-1] if path.endswith("m") and files.exists(path[:-1]) else path for path in candidates)
    found = filter(None, (_python(files, path) for path in paths))
    return tuple(sorted(found, key=lambda python: number(python.version)[:2], reverse=True))


def _folders(files: Files) -> Iterator[str]:
    # Under WSL, PATH also holds Windows's folders, which are slow to list and have no Python for Linux.
    on_path = (folder for folder in files.variable("PATH").split(":") if not re.match(r"/mnt/[a-z]/", folder))
    yield from (folder for folder in on_path if folder.startswith("/") and not folder.rstrip("/").endswith("/shims"))
    yield from _SYSTEM_FOLDERS
    if files.live:
        yield f"{sys.base_prefix}/bin"
    for home in [files.variable("HOME")] if files.live else ["/root", *files.glob("/home/*")]:
        data = files.variable("XDG_DATA_HOME") or f"{home}/.local/share"
        pyenv = files.variable("PYENV_ROOT") or f"{home}/.pyenv"
        for store in (f"{pyenv}/versions", files.variable("UV_PYTHON_INSTALL_DIR") or f"{data}/uv/python"):
            yield from (f"{store}/{name}/bin" for name in sorted(files.names(store) or (), key=number, reverse=True))
        yield from (f"{parent}/{name}/bin" for parent in (home, "/opt") for name in _CONDA_NAMES)
    if conda := files.variable("CONDA_EXE"):
        yield conda.rpartition("/")[0]


def _python(files: Files, path: str) -> Python | None:
    folder, _, name = path.rpartition("/")
    prefix = folder.rpartition("/")[0]
    named = _EXECUTABLE.fullmatch(name)
    if not named or not files.permits(path, os.X_OK):
        return None
    # Its standard library tells an installation from a shim, a venv's copy, PyPy and a free-threaded build.
    if not any(files.exists(f"{prefix}/{lib}/python{named[1]}/os.py") for lib in ("lib", "lib64")):
        return None
    return Python(_patch_level(files, prefix, named[1]) or named[1], path)


def _patch_level(files: Files, prefix: str, minor: str) -> str | None:
    for suffix in ("", "m"):
        header = files.text(f"{prefix}/include/python{minor}{suffix}/patchlevel.h") or ""
        if found := re.search(r'#define PY_VERSION\s+"(\d+\.\d+\.\d+(?:(?:a|b|rc)\d)?)', header):
            return found[1]
    return None
