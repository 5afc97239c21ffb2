"""gpurig with a Python of its own, in a folder that runs from wherever it is unpacked."""

import shutil
import sys
from importlib import metadata
from pathlib import Path

from msgspec.structs import replace

from gpurig.installers import conda
from gpurig.installers.pylock import Resolution, lock_file, resolve
from gpurig.installers.pythons import conda_python
from gpurig.installers.uv import failure, uv
from gpurig.model.actions import Platform
from gpurig.model.sources import Sources
from gpurig.net.credentials import restore

_PYTHON = "3.12"
_LAUNCHER = """#!/bin/sh
exec "$(dirname -- "$0")/python/bin/python" -I -m gpurig "$@"
"""


def lay_out_tool(folder: Path, target: Platform, sources: Sources) -> None:
    platform, prefix = replace(target, python=_PYTHON), folder / "python"
    conda.unpack(
        conda_python(_PYTHON, platform, sources), platform.arch, prefix, Path("/", folder.name, "python"), sources
    )
    own = metadata.distribution("gpurig")
    locked = resolve(Resolution(requirements=own.requires or (), may_build=False), platform, sources)
    listing, site_packages = folder / "pylock.toml", prefix / "lib" / f"python{_PYTHON}" / "site-packages"
    listing.write_text(lock_file(replace(file, url=restore(file.url, sources)) for file in locked), encoding="utf-8")
    where: list[str | Path] = ["--target", site_packages, "--python", sys.executable, "--python-version", _PYTHON]
    options = [
        "--python-platform",
        f"{platform.arch}-manylinux_2_40",
        "--link-mode",
        "copy",
        "--preview-features",
        "pylock",
    ]
    result = uv(["pip", "install", "-r", listing, *where, *options], sources, patient=True)
    listing.unlink()
    if not result.ok:
        raise failure(result, "gather gpurig's own dependencies")
    shutil.copytree(Path(__file__).parents[2], site_packages / "gpurig", ignore=shutil.ignore_patterns("__pycache__"))
    info = site_packages / f"gpurig-{own.version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(own.read_text("METADATA") or "", encoding="utf-8")
    (folder / "gpurig").write_text(_LAUNCHER, encoding="utf-8")
    (folder / "gpurig").chmod(0o755)
