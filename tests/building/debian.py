"""Real upstream sources out of Debian's archive, wherever this machine's apt finds that."""

import subprocess
from pathlib import Path


def archive_address() -> str:
    said = subprocess.check_output(["apt-get", "download", "--print-uris", "base-files"], text=True, cwd="/")
    return said.split("'")[1].partition("/pool/")[0]


def debian_source(folder: Path, package: str, suite: str) -> Path:
    """Its orig archive. Debian's patches lie beside it, where the mirror has them."""
    for needed in ("lists/partial", "cache/archives/partial"):
        (folder / needed).mkdir(parents=True, exist_ok=True)
    (folder / "sources.list").write_text(f"deb-src [trusted=yes] {archive_address()} {suite} main\n")
    settings = {"Etc::sourcelist": folder / "sources.list", "Etc::sourceparts": "-"}
    settings |= {"State::lists": folder / "lists", "Cache": folder / "cache"}
    apt = ["apt-get", "--quiet", *(f"-oDir::{name}={value}" for name, value in settings.items())]
    subprocess.run([*apt, "update"], check=True)
    subprocess.run([*apt, "source", "--download-only", package], cwd=folder)  # a mirror may lack the small files
    return next(folder.glob(f"{package}_*.orig.tar.*z"))
