import pytest

from tests.net.server import server

__all__ = ["server"]

collect_ignore = ["projects"]


@pytest.fixture(scope="session")
def tool_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("tools")


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path, tool_cache):
    """The tests share the toolchains, and nothing that they build. None of them reaches for GitHub or NVIDIA."""
    folder = tmp_path / "cache"
    folder.mkdir()
    for shared in ("conda", "downloads", "toolchains"):
        (tool_cache / shared).mkdir(exist_ok=True)
        (folder / shared).symlink_to(tool_cache / shared)
    monkeypatch.setenv("GPURIG_CACHE_DIR", str(folder))
    for source in ("GITHUB", "NVIDIA"):
        monkeypatch.setenv(f"GPURIG_MIRROR_{source}", (tmp_path / source.lower()).as_uri())
    monkeypatch.chdir(tmp_path)
    return folder
