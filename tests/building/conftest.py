import pytest

from gpurig.host.folders import cache_folder
from tests.net.server import server

__all__ = ["server"]

collect_ignore = ["projects"]


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    """The tests share the toolchains, and nothing that they build. None of them reaches for GitHub or NVIDIA."""
    tool_cache, folder = cache_folder(), tmp_path / "cache"
    folder.mkdir()
    for shared in ("conda", "downloads", "toolchains"):
        (tool_cache / shared).mkdir(parents=True, exist_ok=True)
        (folder / shared).symlink_to(tool_cache / shared)
    monkeypatch.setenv("GPURIG_CACHE_DIR", str(folder))
    monkeypatch.setenv("GPURIG_IGNORE_ESTIMATES", "1")  # they are those of the real TensorFlow
    for source in ("GITHUB", "NVIDIA"):
        monkeypatch.setenv(f"GPURIG_MIRROR_{source}", (tmp_path / source.lower()).as_uri())
    monkeypatch.setenv("GIT_ALLOW_PROTOCOL", "file")
    monkeypatch.chdir(tmp_path)
    return folder
