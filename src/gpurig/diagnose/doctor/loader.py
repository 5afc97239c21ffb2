"""Libraries that the dynamic loader took from elsewhere although the environment brings them.

The answer is the loader's own trace (LD_DEBUG=libs), so RPATH, RUNPATH, conda and ld.so.cache all count as they do.
"""

import filecmp
import os
import re
from collections.abc import Iterator
from pathlib import Path

from gpurig.binary.targets import VENDOR_LIBRARY
from gpurig.diagnose.doctor.origins import set_in
from gpurig.diagnose.doctor.patient import Patient
from gpurig.diagnose.doctor.problem import Problem

SEARCH_VARIABLES = ("LD_LIBRARY_PATH", "LD_PRELOAD")
_WHEEL_FOLDERS = ("nvidia/*/lib", "torch/lib", "_rocm_sdk_*/lib")


def loaded_in(trace: str) -> dict[str, Path]:
    """By name. The loader stops at the first file that suits it, so that is the last that it tried."""
    tried = (Path(path) for path in re.findall(r"(?:trying file=|calling init: )(/.*)", trace))
    return {path.name: path for path in tried if os.path.isfile(path)}  # noqa: PTH113 - a folder may be closed


def shadows(patient: Patient, framework: str, trace: str) -> Iterator[Problem]:
    """One for each folder whose copies won."""
    sites = patient.environment.folders if patient.environment else ()
    folders = [folder for site in sites for pattern in _WHEEL_FOLDERS for folder in site.glob(pattern)]
    winners: dict[Path, list[str]] = {}
    for name, path in loaded_in(trace).items():
        if VENDOR_LIBRARY.match(name) or name.startswith(("libtorch", "libc10")):
            own = [folder / name for folder in folders if (folder / name).is_file()]
            if own and not any(path.samefile(copy) or filecmp.cmp(path, copy) for copy in own):
                winners.setdefault(path.parent, []).append(f"{path} is loaded in place of {own[0]}")
    for folder, lines in winners.items():
        cause = "cudnn-version-mismatch" if all("/libcudnn" in line for line in lines) else "library-shadowed"
        summary = f"{framework} loads libraries from {os.path.normpath(folder)} in place of its own."
        fix, origins = _remedy(patient, folder)
        yield Problem(cause, "warning", summary, (*lines[:4], *origins), fix, framework=framework)


def _remedy(patient: Patient, folder: Path) -> tuple[str, tuple[str, ...]]:
    real = folder.resolve()
    for name in SEARCH_VARIABLES:
        for entry in filter(None, re.split(r"[: ]", patient.variables.get(name, ""))):
            if real in (Path(entry).resolve(), Path(entry).parent.resolve() if name == "LD_PRELOAD" else None):
                return f"Take {entry} out of {name}.", set_in(patient, name)
    if (real.parent / "conda-meta").is_dir():
        return "Those are conda's copies. Remove conda's CUDA packages, or take the framework from conda too.", ()
    return "Reinstall the framework, so that it finds its own copies.", ()
