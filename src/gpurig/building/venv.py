"""The Python that runs a build's scripts, with the torch that an extension is compiled against."""

from pathlib import Path

from msgspec.structs import replace

from gpurig.building.folders import remove
from gpurig.building.session import Session
from gpurig.host.environment import Environment
from gpurig.installers import wheels
from gpurig.installers.uv import failure, uv
from gpurig.model.actions import InstallWheels, Platform
from gpurig.model.build_actions import Compile


def make_venv(session: Session, action: Compile, environment: Environment) -> None:
    """Its own, so that a build never changes the user's environment. uv links the files, so torch costs no space."""
    build, sources = session.build, session.sources
    remove(session.venv)
    made = uv(["venv", "--no-project", "--python", session.tools.prefix / "bin" / "python", session.venv], sources)
    if not made.ok:
        raise failure(made, f"create {session.venv}")
    own = Environment(session.venv)
    wanted = replace(
        action.torch or InstallWheels(platform=Platform(python=build.python)),
        further=(*build.recipe.requirements, *_declared(session.tree)),
        built=build.after,
        provided=("torch",) if action.torch_in_environment else (),
    )
    wheels.unpack(wheels.lock(wanted, own, sources), own, session.venv, sources)
    if action.torch_in_environment:
        # After our own packages, so that the build's setuptools wins.
        line = f"import site; site.addsitedir({str(environment.site_packages)!a})\n"
        (own.site_packages / "zz_environment.pth").write_text(line, encoding="ascii")


def _declared(tree: Path) -> list[str]:
    """What its pyproject.toml asks for, less torch, and less the tools that conda-forge supplies."""
    import tomllib

    from gpurig.model.errors import InputError
    from gpurig.model.specifiers import split

    file = tree / "pyproject.toml"
    try:
        lines = tomllib.loads(file.read_text(encoding="utf-8"))["build-system"]["requires"] if file.is_file() else []
    except KeyError:
        return []
    except ValueError as error:
        raise InputError(f"The source's pyproject.toml cannot be read: {error}.", "Correct it.") from None
    return [line for line in map(str, lines) if split(line)[0] not in ("torch", "cmake", "ninja")]
