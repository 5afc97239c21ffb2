"""A bundle: a tar file with a locked plan, every file of it, and a gpurig that needs nothing installed."""

import io
import os
import shutil
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from msgspec.structs import replace

from gpurig.installers.downloads import cached_path, fetch
from gpurig.installers.hashing import hashed_wheel
from gpurig.installers.pythons import conda_python
from gpurig.jobs.bundled_tool import lay_out_tool
from gpurig.jobs.planner import Planner
from gpurig.jobs.saved_plan import SavedPlan, decoded, encoded, saved
from gpurig.model.actions import Configure, CreateVenv, InstallConda, InstallWheels, Locked
from gpurig.model.errors import InputError, NetworkError, StepError
from gpurig.model.plan import Plan
from gpurig.net.download import file_sha256
from gpurig.planning.environment import platform_of

MANIFEST, TOOL = "plan.json", "gpurig-tool"
_MANIFEST_LIMIT = 16 * 2**20


def files_of(plan: Plan) -> list[Locked]:
    actions = (step.action for step in plan.steps)
    return [
        file
        for action in actions
        if isinstance(action, CreateVenv | InstallConda | InstallWheels)
        for file in action.locked or ()
    ]


def make_bundle(plan: Plan, planner: Planner, out: Path) -> SavedPlan:
    """`planner` must have planned anew."""
    if not out.parent.is_dir() or out.is_dir():
        raise InputError(f"Cannot write the bundle to {out}.", "Give --out a file in a folder that exists.")
    sources, platform = planner.sources, platform_of(planner.question, planner.choice)
    stored = saved(plan, planner)
    for number, step in enumerate(stored.steps):
        action = step.action
        if isinstance(action, CreateVenv):
            action = replace(action, locked=conda_python(action.python, platform, sources))
        elif isinstance(action, InstallWheels):
            action = replace(action, locked=tuple(hashed_wheel(file, sources) for file in action.locked or ()))
        elif isinstance(action, Configure):  # no index can be reached there
            action = replace(action, guard=tuple(line for line in action.guard if not line.startswith("--")))
        stored = stored.with_action(number, action) if action else stored
    files = files_of(stored)
    planner.say(f"Fetching {len(files)} files")
    paths = fetch(files, replace(sources, find_links=(*sources.find_links, *planner.question.request.find_links)))
    draft = out.with_name(f".{out.name}.part")
    try:
        with tempfile.TemporaryDirectory(prefix="gpurig-") as scratch, tarfile.open(draft, "w") as bundle:
            planner.say("Adding gpurig itself")
            lay_out_tool(Path(scratch, TOOL), platform, sources)
            manifest = encoded(stored).encode()
            header = tarfile.TarInfo(MANIFEST)
            header.size = len(manifest)
            bundle.addfile(header, io.BytesIO(manifest))
            for file, path in dict(zip(files, paths, strict=True)).items():
                bundle.add(path.resolve(), _member(file), filter=_anonymous)
            bundle.add(Path(scratch, TOOL), TOOL, filter=_anonymous)
        draft.replace(out)
    except OSError as error:
        raise StepError(f"Cannot write {out}: {error.strerror}.", "Free some space, or name another file.") from None
    finally:
        draft.unlink(missing_ok=True)
    return stored


def _member(file: Locked) -> str:
    return f"files/{file.sha256}/{file.filename}"


def _anonymous(header: tarfile.TarInfo) -> tarfile.TarInfo:
    header.uid, header.gid, header.uname, header.gname = 0, 0, "", ""
    return header


def read_manifest(path: Path) -> SavedPlan:
    with _opened(path) as bundle:
        first = bundle.next()
        content = (
            bundle.extractfile(first) if first and first.name == MANIFEST and first.size < _MANIFEST_LIMIT else None
        )
        if content is None:
            raise InputError(f"{path} is not a gpurig bundle.", "Make one with `gpurig bundle SPEC --out FILE`.")
        return decoded(content.read().decode(errors="replace"), str(path))


def take_files(path: Path, stored: SavedPlan) -> None:
    """Check every file's hash, and put it into the download cache. Only the plan's own files are read."""
    wanted = {_member(file): file for file in files_of(stored)}
    with _opened(path) as bundle:
        for header in bundle:
            if (file := wanted.pop(header.name, None)) and header.isfile() and (content := bundle.extractfile(header)):
                _take(content, file, path)
    if wanted:
        raise _damaged(path, f"{next(iter(wanted.values())).filename} is missing")


def _take(content: IO[bytes], file: Locked, bundle: Path) -> None:
    destination = cached_path(file)
    destination.parent.mkdir(parents=True, exist_ok=True)
    draft = destination.with_name(f".{os.getpid()}")
    try:
        with draft.open("wb") as copy:
            shutil.copyfileobj(content, copy, 2**20)
        if file_sha256(draft) != file.sha256:
            raise _damaged(bundle, f"{file.filename} does not have its hash")
        if not destination.exists():
            draft.replace(destination)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def _opened(path: Path) -> Iterator[tarfile.TarFile]:
    try:
        bundle = tarfile.open(path)  # noqa: SIM115
    except (OSError, tarfile.TarError) as error:
        reason = getattr(error, "strerror", None) or "it is no tar file"
        raise InputError(f"Cannot read the bundle {path}: {reason}.", "Check the path, or copy it again.") from None
    try:
        with bundle:
            yield bundle
    except (tarfile.TarError, EOFError) as error:
        raise _damaged(path, str(error)) from None
    except OSError as error:
        raise StepError(
            f"Cannot unpack {path}: {error.strerror}.", "Free some space, or set GPURIG_CACHE_DIR."
        ) from None


def _damaged(path: Path, why: str) -> NetworkError:
    return NetworkError(f"The bundle {path} is damaged: {why}. Nothing was changed.", "Copy it again.")
