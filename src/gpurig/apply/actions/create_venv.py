"""Create a virtual environment."""

import shutil
from contextlib import suppress
from pathlib import Path

from gpurig.apply.context import Context
from gpurig.apply.journal import Saved
from gpurig.apply.swap import files_under
from gpurig.host.files import Files
from gpurig.installers.pythons import interpreter
from gpurig.installers.uv import failure, uv
from gpurig.model.actions import CreateVenv
from gpurig.model.findings import Finding
from gpurig.model.versions import number, short
from gpurig.probing.pythons import read_pythons

# What `uv venv` makes, apart from bin/activate* and bin/python*.
_OWN = ("pyvenv.cfg", ".gitignore", "CACHEDIR.TAG", ".lock", "lib64", "bin/activate", "bin/deactivate", "bin/py")


def check(action: CreateVenv, context: Context) -> bool:
    return context.environment.kind == "venv" and context.environment.python.exists()


def save(action: CreateVenv, context: Context) -> Saved:
    path = context.environment.path
    return {"created": [str(folder) for folder in (path, *path.parents) if not folder.exists()]}


def do(action: CreateVenv, saved: Saved, context: Context) -> None:
    found = sorted(read_pythons(Files(None)) or (), key=lambda python: number(python.version), reverse=True)
    present = [python.path for python in found if python.path and short(python.version) == short(action.python)]
    python = interpreter(action.python, present, context.sources, context.say, action.locked)
    command: list[str | Path] = [
        "venv",
        "--no-project",
        "--allow-existing",
        "--python",
        python,
        context.environment.path,
    ]
    result = uv(command, context.sources)
    if not result.ok:
        raise failure(result, f"create {context.environment.path}")


def edited(action: CreateVenv, saved: Saved, context: Context) -> list[str]:
    return []  # `undo` leaves an environment that holds anything else


def undo(action: CreateVenv, saved: Saved, context: Context) -> None:
    path = context.environment.path
    if path.is_dir():
        others = [name for name, _ in files_under(path) if not _is_own(name)]
        if others:
            summary = f"{path} stays, since it holds files that gpurig did not add, such as {others[0]}."
            context.findings.append(Finding("edited-since", "warning", summary))
            return
        for entry in path.iterdir():
            shutil.rmtree(entry) if entry.is_dir() and not entry.is_symlink() else entry.unlink()
    for folder in saved["created"]:
        with suppress(OSError):
            Path(folder).rmdir()


def _is_own(name: str) -> bool:
    return name.startswith(_OWN) or name.endswith(".pyc") or Path(name).stem == "_virtualenv"
