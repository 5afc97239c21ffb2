"""Change an environment's files by renames alone, so that the change can stop anywhere and go either way.

New files are first laid out under `new`; those that they replace move to `old`. Where a file lies says how far
the swap has come, so the manifest, written once before the first rename, is all the state there is.
"""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import msgspec
from msgspec import Struct

from gpurig.apply.context import Context
from gpurig.apply.journal import Saved


class Manifest(Struct, frozen=True):
    added: dict[str, tuple[int, int]]  # size and modification time, by path under the environment
    removed: list[str]
    whole: bool = False  # all that is staged goes in, so whole folders can move at once
    schema: int = 1


class Swap:
    def __init__(self, context: Context) -> None:
        self.environment, self.scratch = context.environment.path, context.scratch
        self.new, self.old = self.scratch / "new", self.scratch / "old"
        self._manifest = self.scratch / "manifest.json"

    @property
    def is_staged(self) -> bool:
        return self._manifest.exists()

    def begin(self) -> Path:
        """An empty folder to lay the new files out in."""
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.new.mkdir(parents=True)
        return self.new

    def seal(self, going: Iterable[Path] = (), only: set[str] | None = None) -> None:
        """Fix what will move: the staged files, or `only` those, and the files that are `going`."""
        added = {name: stamp for name, stamp in files_under(self.new) if only is None or name in only}
        inside = (os.path.relpath(path, self.environment) for path in going)
        candidates = dict.fromkeys([*(name for name in inside if not name.startswith("..")), *added])
        is_folder = cache(lambda name: os.path.isdir(f"{self.environment}/{name}"))
        removed = [
            name for name in candidates if is_folder(name.rpartition("/")[0]) and _is_file(f"{self.environment}/{name}")
        ]
        draft = self._manifest.with_suffix(".draft")
        with draft.open("wb") as file:
            file.write(msgspec.json.encode(Manifest(added, removed, only is None)))
            os.fsync(file.fileno())
        draft.rename(self._manifest)

    def forwards(self) -> None:
        manifest = self._read()
        _move(
            [name for name in manifest.removed if not os.path.lexists(f"{self.old}/{name}")], self.environment, self.old
        )
        prune(self.environment, manifest.removed)
        if manifest.whole and self.new.exists():
            _merge(self.new, self.environment)
        else:
            _move(manifest.added, self.new, self.environment)
        shutil.rmtree(self.new, ignore_errors=True)

    def edited(self) -> list[str]:
        if not self.is_staged:
            return []
        manifest = self._read()
        placed = [
            name for name in manifest.added if not os.path.lexists(f"{self.new}/{name}") and not name.endswith(".pyc")
        ]
        changed = [name for name in placed if stamp(f"{self.environment}/{name}") not in (None, manifest.added[name])]
        saved = (name for name in manifest.removed if name not in manifest.added and not name.endswith(".pyc"))
        in_the_way = [
            n for n in saved if os.path.lexists(f"{self.old}/{n}") and os.path.lexists(f"{self.environment}/{n}")
        ]
        return [f"{self.environment}/{name}" for name in changed + in_the_way]

    def backwards(self) -> None:
        if self.is_staged:
            manifest = self._read()
            placed = [name for name in manifest.added if not os.path.lexists(f"{self.new}/{name}")]
            _move(placed, self.environment, self.new, mark_missing=True)
            prune(self.environment, manifest.added)
            _move(manifest.removed, self.old, self.environment)
            self._manifest.unlink()
        shutil.rmtree(self.scratch, ignore_errors=True)
        prune(self.environment, [str(self.scratch.relative_to(self.environment))])

    def _read(self) -> Manifest:
        return msgspec.json.decode(self._manifest.read_bytes(), type=Manifest)


def save(action: object, context: Context) -> Saved:
    """For the handlers that swap: the manifest holds what they need."""
    return {}


def edited(action: object, saved: Saved, context: Context) -> list[str]:
    return Swap(context).edited()


def undo(action: object, saved: Saved, context: Context) -> None:
    Swap(context).backwards()


def stamp(path: str) -> tuple[int, int] | None:
    try:
        status = os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_size, status.st_mtime_ns


def files_under(folder: Path, prefix: str = "") -> Iterator[tuple[str, tuple[int, int]]]:
    """Files and links, with their stamps. Plain strings: a framework has tens of thousands."""
    with os.scandir(f"{folder}/{prefix}") as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                yield from files_under(folder, f"{prefix}{entry.name}/")
            else:
                status = entry.stat(follow_symlinks=False)
                yield prefix + entry.name, (status.st_size, status.st_mtime_ns)


def prune(root: Path, names: Iterable[str]) -> None:
    """Remove the folders that these files left empty. A stray empty one would import as a package."""
    folders = {
        str(parent)
        for folder in {name.rpartition("/")[0] for name in names}
        for parent in (Path(folder), *Path(folder).parents)
    }
    for folder in sorted(folders - {"."}, key=len, reverse=True):
        path = root / folder
        with suppress(OSError):
            if path.name != "site-packages" and {entry.name for entry in path.iterdir()} <= {"__pycache__"}:
                shutil.rmtree(path)


def _is_file(path: str) -> bool:
    return os.path.islink(path) or os.path.isfile(path)


def _merge(source: Path, destination: Path) -> None:
    for entry in list(os.scandir(source)):
        target, is_folder = destination / entry.name, entry.is_dir(follow_symlinks=False)
        if is_folder and target.is_dir():
            _merge(Path(entry.path), target)
        elif not is_folder or next(files_under(Path(entry.path)), None):  # `undo` would leave an empty folder behind
            os.rename(entry.path, target)


def _move(names: Iterable[str], source: Path, destination: Path, *, mark_missing: bool = False) -> None:
    """With `mark_missing`, a file that is gone leaves an empty one, so that it counts as moved."""
    made = set()
    for name in names:
        if not (mark_missing or os.path.lexists(f"{source}/{name}")):
            continue
        if (folder := name.rpartition("/")[0]) not in made:
            os.makedirs(f"{destination}/{folder}", exist_ok=True)
            made.add(folder)
        try:
            os.rename(f"{source}/{name}", f"{destination}/{name}")
        except FileNotFoundError:
            Path(destination, name).touch()
