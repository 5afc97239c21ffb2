"""Fixtures for installs from loopback indexes."""

import pytest

from tests.net.server import server
from tests.support.index import PYTHON, Indexes
from tests.support.machines import machine_file

__all__ = ["indexes", "pascal", "server"]


@pytest.fixture
def indexes(server, monkeypatch, tmp_path) -> Indexes:
    """Every source is a loopback one, and the working folder is the test's own."""
    found = Indexes(server)
    monkeypatch.setenv("PIP_INDEX_URL", found.pypi)
    monkeypatch.setenv("GPURIG_MIRROR_PYTORCH", found.pytorch)
    for source in ("AMD", "CONDA_FORGE", "GITHUB"):
        monkeypatch.setenv(f"GPURIG_MIRROR_{source}", f"{server.url}/absent")
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv-cache"))
    monkeypatch.chdir(tmp_path)
    found.add("pypi", "filelock", "3.20.0")
    found.add("pypi", "numpy", "2.3.0")
    return found


@pytest.fixture
def pascal(indexes, tmp_path) -> list:
    """The arguments for a GTX 1060, whose best build is on PyTorch's cu126 index."""

    indexes.torch("cu126", "2.14.1", vision="0.29.1")
    indexes.torch("pypi", "2.16.0", vision="0.29.2")
    return ["--machine", machine_file(tmp_path / "pascal.json", "GTX 1060", driver="580.82.07"), "--python", PYTHON]
