"""Run the doctor as a user does, and make the environments that it looks at."""

import subprocess
import sys
from pathlib import Path
from typing import Any

from uv import find_uv_bin

from tests.support.cli import gpurig

GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HSA_OVERRIDE_GFX_VERSION")
Answer = dict[str, Any]


def doctor(*arguments: str | Path) -> Answer:
    done = gpurig("doctor", "--json", *arguments, code=None)
    assert done.returncode in (0, 1) and done.stdout, done.stderr
    answer: Answer = done.json
    assert done.returncode == any(finding["severity"] == "error" for finding in answer["findings"])
    return answer


def complaints(answer: Answer) -> list[tuple[str, str]]:
    return [(found["severity"], found["cause"]) for found in answer["findings"] if found["severity"] != "note"]


def said(answer: Answer) -> str:
    """All the words of the first finding."""
    first = answer["findings"][0]
    return "\n".join([first["summary"], *first["evidence"], first["fix"]])


def uv(*arguments: str | Path) -> None:
    subprocess.run([find_uv_bin(), "--quiet", *map(str, arguments)], check=True)


def venv(path: Path, python: Path | str = sys.executable, *packages: str) -> Path:
    uv("venv", "--python", python, path)
    if packages:
        uv("pip", "install", "--python", path, *packages)
    return path


def distribution(site: Path, name: str, version: str, files: dict[str, str], *requires: str) -> Path:
    """Lay a distribution down as pip would."""
    info = site / f"{name.replace('-', '_')}-{version}.dist-info"
    metadata = "".join([f"Name: {name}\nVersion: {version}\n", *(f"Requires-Dist: {line}\n" for line in requires)])
    every = {**files, f"{info.name}/METADATA": metadata, f"{info.name}/INSTALLER": "pip\n"}
    for path, text in every.items():
        (site / path).parent.mkdir(parents=True, exist_ok=True)
        (site / path).write_text(text)
    (info / "RECORD").write_text("".join(f"{path},,\n" for path in (*every, f"{info.name}/RECORD")))
    return info


def library(path: Path, code: str, *flags: str | Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    command = ["gcc", "-shared", "-fPIC", "-o", path, f"-Wl,-soname,{path.name}", "-xc", "-", "-xnone", *flags]
    subprocess.run(list(map(str, command)), input=code, text=True, check=True)
    return path
