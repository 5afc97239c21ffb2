"""Resolve requirements with uv into locked files, and write those for uv to install."""

import json
import re
import sys
import tempfile
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from msgspec import Struct
from msgspec.structs import replace

from gpurig.catalog.projects import projects
from gpurig.installers.uv import failure, uv
from gpurig.model.actions import Locked, Platform
from gpurig.model.errors import NothingFitsError
from gpurig.model.offer import VendorIndex
from gpurig.model.sources import Sources
from gpurig.model.specifiers import admits, split
from gpurig.model.versions import build_number, number
from gpurig.net.credentials import restore, withhold

_PLAIN = re.compile(r"[a-z0-9]([\w.-]*[a-z0-9])? \d+(\.\d+)*((a|b|rc|\.post|\.dev)\d+)*(\+[a-z0-9]+(\.[a-z0-9]+)*)?")
# The glibc minor versions that uv can resolve for.
_MANYLINUX = (17, 28, *range(31, 41))


class Resolution(Struct, frozen=True, kw_only=True):
    requirements: Sequence[str] = ()
    further: Sequence[str] = ()  # lines of a requirements file, so a bare path or URL will do
    constraints: Sequence[str] = ()
    excluded: Sequence[str] = ()
    vendor_index: VendorIndex | None = None  # already mirrored
    from_vendor: Sequence[str] = ()  # names among the requirements
    installed: Mapping[str, str] = {}  # versions to keep where they do
    may_build: bool = True


def resolve(wanted: Resolution, platform: Platform, sources: Sources) -> tuple[Locked, ...]:
    """With several indexes, uv drops a preferred version if the first to list it has no file for this Python.

    A pin has no such fault, so what moved without need is pinned in a second try.
    """
    if not (sources.best_match and wanted.installed):
        return _compile(wanted, platform, sources)
    try:
        locked = _compile(wanted, platform, sources)
    except NothingFitsError:
        locked = _compile(replace(wanted, installed={}), platform, sources)
    bounds = [split(line)[:2] for line in (*wanted.requirements, *wanted.further, *wanted.constraints)]
    moved = {
        file.name: had
        for file in locked
        if (had := wanted.installed.get(file.name, file.version)) != file.version
        and not file.direct
        and all(admits(specifier, had) for name, specifier in bounds if name == file.name)
    }
    pins = [f"{file.name}=={moved.get(file.name, file.version)}" for file in locked if not file.direct]
    with suppress(NothingFitsError):
        if moved:
            return _compile(replace(wanted, installed={}, constraints=(*wanted.constraints, *pins)), platform, sources)
    return locked


def _compile(wanted: Resolution, platform: Platform, sources: Sources) -> tuple[Locked, ...]:
    with tempfile.TemporaryDirectory(prefix="gpurig-") as name:
        folder = Path(name)
        (folder / "pyproject.toml").write_text(_project(wanted, sources), encoding="utf-8")
        (folder / "pylock.toml").write_text(_preferences(wanted.installed), encoding="utf-8")
        command: list[str | Path] = ["pip", "compile", folder / "pyproject.toml", "-o", folder / "pylock.toml"]
        for option, lines in (
            ("", wanted.further),
            ("--constraints=", wanted.constraints),
            ("--excludes=", wanted.excluded),
        ):
            if lines:
                file = folder / f"{option.strip('-=') or 'requirements'}.txt"
                file.write_text(restore("\n".join(lines) + "\n", sources), encoding="utf-8")
                command.append(f"{option}{file}")
        command += ["--only-binary", ",".join(projects().wheels_only) if wanted.may_build else ":all:"]
        command += ["--python", sys.executable, "--python-version", platform.python, *_platform_option(platform)]
        result = uv([*command, *(["--no-index"] if sources.no_index else []), "--color", "never"], sources)
        if not result.ok:
            raise failure(result, "resolve the packages")
        packages = tomllib.loads((folder / "pylock.toml").read_text(encoding="utf-8")).get("packages", [])
        return tuple(_locked(package, folder, sources) for package in packages)


def _platform_option(platform: Platform) -> list[str]:
    """uv knows this machine's own platform exactly, and others only in steps."""
    import platform as local

    here = local.libc_ver()[1]
    if platform.arch == local.machine() and (not platform.glibc or number(platform.glibc)[:2] >= number(here)[:2]):
        return []
    minor = number(platform.glibc or "2.28")[1]
    # Wheels for 2.27 are common and uv has no such step; the frameworks' own floors are judged by `fit`.
    step = 28 if minor == 27 else max((step for step in _MANYLINUX if step <= minor), default=17)
    return ["--python-platform", f"{platform.arch}-manylinux_2_{step}"]


def _string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _project(wanted: Resolution, sources: Sources) -> str:
    lines = ["[project]", 'name = "your-request"', 'version = "0"']
    lines += [f"dependencies = [{', '.join(_string(restore(line, sources)) for line in wanted.requirements)}]"]
    if index := wanted.vendor_index:
        lines += ["[[tool.uv.index]]", 'name = "vendor"', f"url = {_string(index.url)}", "explicit = true"]
        lines += ['format = "flat"'] if index.flat else []
        lines += ["[tool.uv.sources]", *(f'{_string(name)} = {{ index = "vendor" }}' for name in wanted.from_vendor)]
    return "\n".join(lines) + "\n"


def _preferences(installed: Mapping[str, str]) -> str:
    """uv keeps the versions of an earlier output where it can. It refuses names and versions that only conda allows."""
    installed = {name: version for name, version in installed.items() if _PLAIN.fullmatch(f"{name} {version}")}
    entries = (
        f"[[packages]]\nname = {_string(name)}\nversion = {_string(version)}\n" for name, version in installed.items()
    )
    return 'lock-version = "1.0"\ncreated-by = "gpurig"\n' + ("".join(entries) or "packages = []\n")


def _locked(package: dict[str, Any], folder: Path, sources: Sources) -> Locked:
    name, version = package["name"], package.get("version", "")
    if vcs := package.get("vcs"):
        part = f"#subdirectory={vcs['subdirectory']}" if "subdirectory" in vcs else ""
        url = f"{vcs['type']}+{vcs['url']}@{vcs['commit-id']}{part}"
        return Locked(name=name, version=version, url=withhold(url, sources), direct=True)
    wheels = sorted(package.get("wheels", []), key=_specificity)
    file = wheels[-1] if wheels else package.get("sdist") or package.get("archive") or package["directory"]
    return Locked(
        name=name,
        version=version,
        url=withhold(file["url"], sources) if "url" in file else (folder / file["path"]).resolve().as_uri(),
        sha256=file.get("hashes", {}).get("sha256"),
        size=file.get("size"),
        direct="archive" in package or "directory" in package,
        editable=file.get("editable", False),
    )


def _specificity(wheel: dict[str, Any]) -> tuple[object, ...]:
    """uv lists every wheel that suits the platform. Prefer compiled, for this very Python, and the last build."""
    filename = str(wheel.get("name") or wheel.get("url") or wheel["path"]).rpartition("/")[2]
    python, abi, platform = filename.split("-")[-3:]
    return platform != "any.whl", abi.startswith("cp") and not abi.endswith("t"), number(python), build_number(filename)


def lock_file(files: Iterable[Locked]) -> str:
    """A pylock.toml for `uv pip install -r`."""
    entries = ['lock-version = "1.0"', 'created-by = "gpurig"']
    for file in files:
        entries += ["[[packages]]", f"name = {_string(file.name)}"]
        entries += [f"version = {_string(file.version)}"] if file.version else []
        entries.append(_source(file))
    return "\n".join(entries) + "\n"


def _source(file: Locked) -> str:
    if file.url.startswith("git+"):
        address, _, part = file.url.removeprefix("git+").partition("#subdirectory=")
        url, _, commit = address.rpartition("@")
        subdirectory = f", subdirectory = {_string(part)}" if part else ""
        return f'vcs = {{ type = "git", url = {_string(url)}, commit-id = {_string(commit)}{subdirectory} }}'
    path = unquote(file.url.removeprefix("file://")) if file.url.startswith("file://") else None
    if path and Path(path).is_dir():
        return f"directory = {{ path = {_string(path)}, editable = {str(file.editable).lower()} }}"
    place = f"path = {_string(path)}" if path else f"url = {_string(file.url)}"
    table = f"{{ {place}, hashes = {{ {f'sha256 = {_string(file.sha256)}' if file.sha256 else ''} }} }}"
    if file.direct:
        return f"archive = {table}"
    return f"wheels = [{table}]" if file.filename.endswith(".whl") else f"sdist = {table}"
