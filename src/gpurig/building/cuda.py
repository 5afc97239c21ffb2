"""A CUDA toolkit in the usual layout: from conda-forge, from the system, or out of NVIDIA's installer."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from gpurig.building.folders import cached, link, remove, write_script
from gpurig.building.prefixes import Say
from gpurig.catalog.recipes_tools import tools
from gpurig.host.process import run
from gpurig.model.errors import NetworkError, StepError
from gpurig.model.sources import Sources
from gpurig.net.download import download

_PROGRAMS = ("bin2c", "crt", "cudafe++", "cuobjdump", "fatbinary", "nvdisasm", "nvlink", "nvprune", "ptxas")
_NOT_NEEDED = re.compile(r"nsight|sample|documentation|demo|nvvp|gdb|nvidia_fs|integration", re.IGNORECASE)


def toolkit(version: str, prefix: Path, sources: Sources, say: Say) -> Path:
    """The folder whose bin/nvcc is to be used. `prefix` holds the build's conda-forge packages."""
    if (prefix / "bin" / "nvcc").exists():
        return prefix
    named = (Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name))
    for folder in (*named, Path(f"/usr/local/cuda-{version}"), Path("/usr/local/cuda"), Path("/opt/cuda")):
        if nvcc_release(folder) == version:
            return folder
    return cached("toolchains", f"cuda-{version}", lambda folder: _from_installer(version, folder, sources, say))


def nvcc_release(folder: Path) -> str | None:
    found = re.search(r"release (\d+\.\d+)", run([folder / "bin" / "nvcc", "--version"], timeout=60).stdout)
    return found[1] if found else None


def lay_out(real: Path, home: Path, launcher: tuple[Path, ...]) -> None:
    """Build scripts look for include, lib64 and bin/nvcc under one folder, and conda-forge has them elsewhere."""
    target = real / "targets" / "x86_64-linux"
    places = {"include": target / "include", "lib64": target / "lib"} if target.is_dir() else {}
    for name in ("include", "lib64", "nvvm", "extras", "targets", "version.txt", *(f"bin/{n}" for n in _PROGRAMS)):
        if (found := places.get(name, real / name)).exists():
            link(home / name, found)
    write_script(home / "bin" / "nvcc", *launcher, real / "bin" / "nvcc")


def _from_installer(version: str, folder: Path, sources: Sources, say: Say) -> None:
    """As root the installer would change the system, so its archive is only unpacked."""
    fix = f"Install the CUDA {version} toolkit, and set CUDA_HOME to it."
    if (runfile := tools().runfiles.rows.get(version)) is None:
        raise StepError(
            f"CUDA {version} is neither on conda-forge nor on this machine.", fix, cause="toolkit-not-found"
        )
    say(f"Fetching NVIDIA's installer of CUDA {version} (2 to 4 GB, under NVIDIA's licence) for its nvcc")
    try:
        installer = download(
            sources.mirrored(runfile.url), folder.with_name(f"{folder.name}.run"), sources, sha256=runfile.sha256
        )
    except NetworkError as error:
        raise NetworkError(str(error), f"{fix} Or name a mirror with --mirror nvidia=URL.") from None
    unpack_installer(installer, folder)
    if nvcc_release(folder) != version:
        raise StepError(f"No nvcc {version} was found in NVIDIA's installer.", fix, cause="toolkit-not-found")
    installer.unlink()


def unpack_installer(installer: Path, folder: Path) -> None:
    scratch = folder / "unpacked"
    _unpack(installer, scratch)
    for inner in list(scratch.glob("*/run_files/cuda-linux*.run")):  # up to CUDA 10.0
        _unpack(inner, scratch / "inner" / "builds")
    # The compiler's part first: it has the links that the others' folders go through.
    for part in sorted(_parts(scratch), key=lambda part: not (part / "bin" / "nvcc").exists()):
        _merge(part, folder)
    remove(scratch)


def _unpack(installer: Path, folder: Path) -> None:
    folder.mkdir(parents=True)
    result = run(["sh", installer, "--keep", "--noexec"], timeout=None, cwd=folder)
    if not result.ok:
        raise StepError("NVIDIA's installer could not be unpacked.", "Check the free space.", evidence=result.tail(4))


def _parts(scratch: Path) -> Iterator[Path]:
    return (part for part in scratch.glob("*/builds/*") if part.is_dir() and not _NOT_NEEDED.search(part.name))


def _merge(part: Path, into: Path) -> None:
    for entry in sorted(part.iterdir(), key=lambda entry: entry.name != "targets"):
        place = into / entry.name
        if not os.path.lexists(place):
            entry.rename(place)
        elif entry.is_dir() and not entry.is_symlink():
            place.resolve().mkdir(parents=True, exist_ok=True)
            _merge(entry, place)
