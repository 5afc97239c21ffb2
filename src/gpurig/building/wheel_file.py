"""Write a wheel from an unpacked one."""

import base64
import csv
import re
import zipfile
from pathlib import Path

from gpurig.model.errors import StepError
from gpurig.net.download import file_sha256


def info_of(tree: Path) -> Path:
    found = list(tree.glob("*.dist-info"))
    if len(found) != 1 or not (found[0] / "METADATA").is_file():
        raise StepError("What the build left is not a wheel: it has no metadata.", cause="build-failed")
    return found[0]


def new_wheel(tree: Path, name: str, version: str) -> None:
    """The metadata of a wheel that holds only libraries."""
    info = tree / f"{name}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n", encoding="utf-8")
    tags = "Wheel-Version: 1.0\nGenerator: gpurig\nRoot-Is-Purelib: false\nTag: py3-none-linux_x86_64\n"
    (info / "WHEEL").write_text(tags, encoding="utf-8")


def set_header(file: Path, line: str, replacing: str) -> None:
    """Add a header line, in place of those that match `replacing`."""
    headers, gap, body = file.read_text(encoding="utf-8", errors="replace").partition("\n\n")
    kept = [each for each in headers.splitlines() if not re.fullmatch(replacing, each)]
    file.write_text("\n".join((*kept, line)) + (gap or "\n") + body, encoding="utf-8")


def pack(tree: Path, wheel: Path) -> None:
    record = info_of(tree) / "RECORD"
    files = sorted(path for path in tree.rglob("*") if path.is_file() and path != record)
    with record.open("w", encoding="utf-8", newline="") as file:
        rows = [(path.relative_to(tree), f"sha256={_hash(path)}", path.stat().st_size) for path in files]
        csv.writer(file, lineterminator="\n").writerows([*rows, (record.relative_to(tree), "", "")])
    with zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for path in sorted((*files, record), key=lambda path: path.is_relative_to(record.parent)):
            archive.write(path, path.relative_to(tree))


def _hash(path: Path) -> str:
    return base64.urlsafe_b64encode(bytes.fromhex(file_sha256(path))).rstrip(b"=").decode()
