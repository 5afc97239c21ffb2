import pytest


@pytest.fixture(autouse=True)
def own_journal(monkeypatch, tmp_path_factory):
    """No test sees the user's journal, configuration or active environment."""
    folder = tmp_path_factory.mktemp("gpurig")
    monkeypatch.setenv("GPURIG_STATE_DIR", str(folder / "state"))
    monkeypatch.setenv("GPURIG_CONFIG_DIR", str(folder / "config"))
    for name in ("VIRTUAL_ENV", "CONDA_PREFIX", "GPURIG_DEBUG"):
        monkeypatch.delenv(name, raising=False)
