"""Read what a clone starts from: a venv, a conda environment, an environment.yml or a requirements file."""

import json
import re
from pathlib import Path
from typing import Any

from msgspec import Struct

from gpurig.host.environment import Distribution, Environment, find_environment
from gpurig.host.text import read_user_file, unpasted
from gpurig.jobs.specs import with_lines
from gpurig.model.errors import InputError
from gpurig.model.request import Blas, Request
from gpurig.model.versions import short

_CONDA_SPEC = re.compile(r"(?:\S+::)?([\w.-]+)\s*(==?|(?=[<>!~\s\d])|$)\s*(.*)")
# What `pip freeze` writes for a package that conda built: a path on the builder's machine.
_GONE = re.compile(r"(?m)^([\w.-]+) @ file://(\S+)$")


class Source(Struct, frozen=True, kw_only=True):
    path: Path
    python: str | None = None
    conda: dict[str, str] | None = None  # name: conda's version spec. None: it is no conda environment
    pip: Request = Request()
    blas: Blas | None = None


def read_source(name: str) -> Source:
    path = Path(name).expanduser()
    if not path.is_file() and (environment := find_environment(name)).kind:
        return _environment(environment)
    if path.is_dir() or not path.exists():
        fix = "Give a venv, a conda environment's path or name, an environment.yml or a requirements file."
        raise InputError(f"{name} is no environment and no file.", fix)
    text = unpasted(read_user_file(path, "environment file"))
    if path.suffix.lower() in (".yml", ".yaml") or re.search(r"(?im)^\s*dependencies\s*:", text):
        return _environment_file(text, path)
    return Source(path=path, pip=_requirements(text, path))


def _requirements(text: str, origin: Path) -> Request:
    return with_lines(
        Request(), _GONE.sub(lambda found: found[0] if Path(found[2]).exists() else found[1], text), origin
    )


def _environment(environment: Environment) -> Source:
    is_conda = environment.kind == "conda"
    records = (path.stem.rsplit("-", 2) for path in sorted(environment.path.glob("conda-meta/*.json")))
    conda = {name: f"=={version}" for name, version, _ in records}
    own = [found for found in environment.distributions() if not (is_conda and found.is_from_conda)]
    return Source(
        path=environment.path,
        python=short(environment.python_version or "") or None,
        conda=conda if is_conda else None,
        blas="mkl" if any(environment.path.glob("conda-meta/*blas-*mkl.json")) else None,
        pip=Request(specs=tuple(map(_as_installed, own))),
    )


def _as_installed(found: Distribution) -> str:
    """From where it came, if that was a repository or a project that is still there."""
    try:
        origin = json.loads((found.info / "direct_url.json").read_bytes())
    except (OSError, ValueError):
        origin = {}
    url = origin.get("url", "")
    if vcs := origin.get("vcs_info"):
        part = f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
        return f"{found.name} @ {vcs['vcs']}+{url}@{vcs['commit_id']}{part}"
    from gpurig.net.http import local_path

    if url and ((path := local_path(url)) is None or path.exists()):
        return f"-e {url}" if origin.get("dir_info", {}).get("editable") else f"{found.name} @ {url}"
    return f"{found.name}=={found.version}"


def _environment_file(text: str, path: Path) -> Source:
    """Its name, prefix and channels belong to the machine that it was exported on, and are not read."""
    import yaml

    try:
        # Every scalar stays text, so that 3.10 is not 3.1.
        document = yaml.load(text.expandtabs(2), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}.", "Correct it.") from None
    entries = _lowered(document).get("dependencies")
    if not isinstance(entries, list):
        raise InputError(f"{path} has no list of dependencies.", "Export it with `conda env export`.")
    conda, pip = {}, []
    for entry in filter(None, entries):
        if isinstance(lines := _lowered(entry).get("pip"), list) and all(isinstance(line, str) for line in lines):
            pip += lines
        elif isinstance(entry, str) and (found := _CONDA_SPEC.fullmatch(entry.strip())):
            conda[found[1].lower()] = _version_spec(found[2], found[3])
        elif entry != {"pip": ""}:
            raise InputError(f"{path}: {entry!r} is not a package.", "Write it as conda does, such as numpy=1.26.")
    python = re.fullmatch(r"(?:==)?(\d\.\d+)[\d.*]*", conda.get("python", ""))
    blas: Blas | None = "mkl" if re.search(r"(?m)blas=\S*mkl\s*$", text) else None
    return Source(
        blas=blas, path=path, python=python[1] if python else None, conda=conda, pip=_requirements("\n".join(pip), path)
    )


def _lowered(table: object) -> dict[str, Any]:
    return {str(key).lower(): value for key, value in table.items()} if isinstance(table, dict) else {}


def _version_spec(operator: str, rest: str) -> str:
    """Build strings name one Python and one channel, so they go."""
    version, *build = re.split(r"(?<=[\w*])(?:=|\s+)(?=[\w*])", rest.strip())
    if not version[:1].isdigit():
        return version.replace(" ", "").strip("*")
    if re.search(r"[*,|]", version):
        return version
    return f"=={version}" if operator != "=" or build or version.count(".") >= 2 else f"{version}.*"
