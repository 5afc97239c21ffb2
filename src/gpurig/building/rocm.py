"""The system's ROCm, whose hipcc compiles for AMD's GPUs."""

import os
from pathlib import Path

from gpurig.model.errors import StepError
from gpurig.model.versions import number, short


def find_rocm(version: str) -> Path:
    """One of the same minor release."""
    named = [Path(os.environ[name]) for name in ("ROCM_PATH", "ROCM_HOME") if os.environ.get(name)]
    opt = Path("/opt")
    folders = [*named, opt / "rocm", *sorted(opt.glob("rocm-*"), reverse=True), *sorted(opt.glob("rocm/core-*"))]
    found = {folder: have for folder in folders if (have := _release(folder))}
    suited = [folder for folder, have in found.items() if short(have) == short(version)]
    for folder in suited:
        if (folder / "bin" / "hipcc").exists():
            return folder
    have = "; ".join(f"{folder} is {release}" for folder, release in found.items())
    raise StepError(
        f"ROCm {short(version)} in {suited[0]} has no hipcc."
        if suited
        else f"Compiling needs ROCm {short(version)} on this machine.",
        "Install it with its development packages, or set ROCM_PATH. `gpurig install --route source` plans that step.",
        cause="toolkit-mismatch" if found and not suited else "toolkit-not-found",
        evidence=(have,) if have else (),
    )


def _release(folder: Path) -> str | None:
    texts = (file.read_text(errors="replace") for file in sorted(folder.glob(".info/version*")))
    return next((".".join(map(str, number(text))) for text in texts if number(text)), None)
