"""See and free the disk that gpurig's caches take."""

import os
import shutil
from pathlib import Path

from msgspec import Struct

from gpurig.apply.journal import journals
from gpurig.host.folders import cache_folder, data_folder
from gpurig.installers.uv import uv
from gpurig.model.errors import InputError
from gpurig.model.findings import Report
from gpurig.model.sources import Sources
from gpurig.model.wording import did_you_mean, listed

UV = "uv"


class Store(Struct, frozen=True):
    name: str
    path: str
    bytes: int  # what removing it would free: files that an environment also links to are not counted
    clearable: bool


class Stores(Report, frozen=True, kw_only=True):
    stores: tuple[Store, ...] = ()


def stores() -> Stores:
    own = sorted(cache_folder().iterdir()) if cache_folder().is_dir() else []
    places = [(path.name, path, True) for path in own if path.is_dir()]
    places += [(UV, Path(found), True) for found in uv(["cache", "dir"], Sources()).stdout.splitlines()]
    # Environments run on these Pythons, and `undo` needs what was set aside.
    places += [("pythons", data_folder() / "pythons", False)]
    places += [
        ("undo", Path(path, ".gpurig", "steps"), False)
        for path in sorted({j.plan.environment for j in journals()} - {""})
    ]
    return Stores(
        stores=tuple(
            Store(name, str(path), _size(path), clearable) for name, path, clearable in places if path.is_dir()
        )
    )


def clear(names: tuple[str, ...]) -> Stores:
    """What was cleared. Without names, all but uv's, which serves other projects too."""
    known = {store.name: store for store in stores().stores if store.clearable}
    for name in set(names) - known.keys():
        raise InputError(
            f"There is no cache {name!r} to clear.",
            did_you_mean(name, known) or f"There are: {listed(known) or 'none'}.",
        )
    chosen = [known[name] for name in names or known.keys() - {UV}]
    for store in chosen:
        if store.name == UV:
            uv(["cache", "clean"], Sources())
        else:
            shutil.rmtree(store.path, ignore_errors=True)
    return Stores(stores=tuple(sorted(chosen, key=lambda store: store.name)))


def _size(folder: Path) -> int:
    found = (os.lstat(Path(parent, name)) for parent, _, names in os.walk(folder) for name in names)
    return sum(status.st_blocks * 512 for status in found if status.st_nlink == 1)
