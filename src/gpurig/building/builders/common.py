"""What the builders share."""

import re
from pathlib import Path

from gpurig.building.session import Command, Session
from gpurig.model.errors import InputError


def must_have(session: Session, tree: Path, *names: str) -> None:
    if not any((tree / name).exists() for name in names):
        summary = f"This is not the source of {session.build.name}: it has no {' or '.join(names)}."
        raise InputError(summary, "Give --source the project's top folder, archive or git URL.")


def submodules_must_be_there(session: Session, tree: Path, *usual: str) -> None:
    """GitHub's archives of a tag leave them out. `usual` are looked for where the tree does not list its own."""
    listing = tree / ".gitmodules"
    paths = re.findall(r"(?m)^\s*path\s*=\s*(\S+)", listing.read_text(errors="replace")) if listing.is_file() else []
    empty = [path for path in paths if (tree / path).is_dir() and not any((tree / path).iterdir())]
    if missing := empty or [path for path in usual if not (tree / path).is_dir()]:
        raise InputError(
            f"The source of {session.build.name} lacks its submodules, such as {missing[0]}.",
            "Run `git submodule update --init --recursive` in it, or give --source a git URL.",
        )


def cmake_launchers(session: Session) -> dict[str, str]:
    return {f"CMAKE_{language}_COMPILER_LAUNCHER": str(session.tools.launcher) for language in ("C", "CXX", "CUDA")}


def native_flags(session: Session) -> dict[str, str]:
    """setuptools drops Python's own flags, -O2 among them, once these are set."""
    return dict.fromkeys(("CFLAGS", "CXXFLAGS"), f"-O2 -march={session.build.march}")


def wheel_command(session: Session) -> Command:
    """setup.py goes on from its build folder. Without one that builds, the project's own backend is called."""
    project = session.tree / "pyproject.toml"
    backend = (
        re.search(r"""(?m)^build-backend\s*=\s*['"](\w+)""", project.read_text(errors="replace"))
        if project.is_file()
        else None
    )
    if (session.tree / "setup.py").is_file() and (backend is None or backend[1] == "setuptools"):
        flags = map(session.fill, session.build.recipe.flags)
        return [session.python, "setup.py", *flags, "bdist_wheel", "--dist-dir", session.workspace.dist]
    options = ["--wheel", "--no-isolation", "--skip-dependency-check", "--outdir"]
    return [session.python, "-m", "build", *options, session.workspace.dist]
