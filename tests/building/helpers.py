"""Start gpurig, wait for what it does, and look into what it built."""

import json
import os
import subprocess
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.cli import COMMAND

PROJECTS = Path(__file__).parent / "projects"
_PATIENCE = 3600  # only so that a broken test ends


@contextmanager
def started(*arguments, prefix=(), **options) -> Iterator[subprocess.Popen]:
    command = [*prefix, *COMMAND, *map(str, arguments)]
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **(streams | options)) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for(condition: Callable[[], object], process: subprocess.Popen | None = None):
    """What the condition gave. It fails where the process ends first."""
    deadline = time.monotonic() + _PATIENCE
    while not (found := condition()):
        assert process is None or process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return found


def working_in(folder: Path) -> dict[int, str]:
    """The names of the processes whose working folder is in this one, which is the test's own."""
    found = {}
    for entry in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if f"{folder}/" in f"{(entry / 'cwd').readlink()}/":  # that of a process in a chroot starts with its root
                found[int(entry.name)] = (entry / "comm").read_text().strip()
    return found


def log_in(cache: Path) -> str:
    """Of the one build, whether it is finished or not."""
    return "".join(path.read_text() for path in cache.glob("*/*/build.log"))


def record_in(wheel: Path) -> dict:
    with zipfile.ZipFile(wheel) as file:
        return json.loads(file.read(next(name for name in file.namelist() if name.endswith("/gpurig-build.json"))))


def cuobjdump(cache: Path, library: Path) -> set[str]:
    """The architectures of its cubins and PTX, by NVIDIA's own tool."""
    newest = max(cache.glob("toolchains/*/conda-meta/cuda-cuobjdump-*"), key=lambda record: record.name)
    said = subprocess.check_output(
        [newest.parents[1] / "bin/cuobjdump", "--list-elf", "--list-ptx", library], text=True
    )
    return {".".join(line.split(".")[-2:]) for line in said.splitlines() if " file " in line}


def offload_targets(file: Path) -> list[str]:
    """The architectures of its AMD kernels, by LLVM's own tool."""
    subprocess.run(["objcopy", "--dump-section", ".hip_fatbin=bundle", file], check=True)
    bundles = subprocess.check_output(["clang-offload-bundler-22", "--list", "--type=o", "--input=bundle"], text=True)
    return [line.rpartition("-")[2] for line in bundles.split() if "amdgcn" in line]


def git_repository(folder: Path, tag: str) -> str:
    """Commits what is there. Gives the commit."""
    identity = {f"GIT_{who}_{what}": "t@t" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}

    def git(*words: str) -> str:
        return subprocess.check_output(["git", *words], cwd=folder, env=os.environ | identity, text=True).strip()

    git("init", "--quiet")
    git("add", "--all", "--force")
    git("commit", "--quiet", "--message", tag)
    git("tag", "--force", "--annotate", "--message", tag, tag)
    return git("rev-parse", "HEAD")
