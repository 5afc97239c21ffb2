from pathlib import Path

import pytest

from tests.doctor.helpers import GPU_VARIABLES
from tests.support.fake_root import FakeRoot
from tests.support.old_machines import conda_prefix


@pytest.fixture(autouse=True)
def _apart(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("GPURIG_STATE_DIR", str(tmp_path / "state"))
    monkeypatch.setenv("GPURIG_DEBUG", "1")
    for name in (*GPU_VARIABLES, "VIRTUAL_ENV", "CONDA_PREFIX", "LD_LIBRARY_PATH", "PYTHONPATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def host(tmp_path: Path) -> FakeRoot:
    return FakeRoot(tmp_path / "root").ubuntu().running()


@pytest.fixture(scope="session")
def python310(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """The newest Python of torch 1.12.1, which is the smallest download that NumPy 2 can meet."""
    return conda_prefix(tmp_path_factory.mktemp("python") / "3.10", "3.10")
