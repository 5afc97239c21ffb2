"""Where gpurig keeps its own files."""

import os
from pathlib import Path


def _folder(own: str, xdg: str, default: str) -> Path:
    if chosen := os.environ.get(own):
        return Path(chosen).absolute()
    return Path(os.environ.get(xdg) or Path.home() / default) / "gpurig"


def cache_folder() -> Path:
    """What can be fetched or built again."""
    return _folder("GPURIG_CACHE_DIR", "XDG_CACHE_HOME", ".cache")


def state_folder() -> Path:
    """The journals."""
    return _folder("GPURIG_STATE_DIR", "XDG_STATE_HOME", ".local/state")


def data_folder() -> Path:
    """What environments depend on, such as the Pythons that gpurig fetched."""
    return _folder("GPURIG_DATA_DIR", "XDG_DATA_HOME", ".local/share")


def config_folder() -> Path:
    return _folder("GPURIG_CONFIG_DIR", "XDG_CONFIG_HOME", ".config")


def built_wheel(key: str) -> Path | None:
    """The finished wheel of a build from source."""
    return next((cache_folder() / "wheels" / key).glob("*.whl"), None)
