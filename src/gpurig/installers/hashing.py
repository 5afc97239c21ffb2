"""Make any locked package a wheel with a hash, so that it installs where there is no network and no build."""

import tempfile
from pathlib import Path

from msgspec.structs import replace

from gpurig.installers.downloads import cached_path
from gpurig.installers.uv import failure, uv
from gpurig.model.actions import Locked
from gpurig.model.errors import InputError
from gpurig.model.sources import Sources
from gpurig.net.credentials import restore
from gpurig.net.download import download, file_sha256
from gpurig.net.http import local_path

_BUILD_IT = "Build its wheel for that machine with `gpurig build`, and pass it with --find-links."


def hashed_wheel(file: Locked, sources: Sources) -> Locked:
    if file.sha256 and file.filename.endswith(".whl"):
        return file
    if file.url.startswith("git+"):
        raise InputError(f"{file.name} comes from a repository, which a bundle cannot hold.", _BUILD_IT)
    with tempfile.TemporaryDirectory(prefix="gpurig-") as scratch:
        path = local_path(file.url)
        if not (path and path.is_dir()):
            path = download(restore(file.url, sources), Path(scratch, file.filename), sources, sha256=file.sha256)
        wheel = path if path.suffix == ".whl" else _built(file, path, Path(scratch, "built"), sources)
        hashed = replace(
            file,
            url=f"file:///{wheel.name}",
            sha256=file_sha256(wheel),
            size=wheel.stat().st_size,
            direct=False,
            editable=False,
        )
        download(wheel.as_uri(), cached_path(hashed), sources, sha256=hashed.sha256)
    return hashed


def _built(file: Locked, source: Path, out: Path, sources: Sources) -> Path:
    result = uv(["build", "--wheel", "--out-dir", out, source], sources, patient=True)
    if not result.ok:
        raise failure(result, f"build {file.name}")
    wheel = next(out.glob("*.whl"))
    if not wheel.name.endswith("-any.whl"):
        raise InputError(f"{file.name} has compiled code and no wheel for that machine.", _BUILD_IT)
    return wheel
