"""Kills, a full disk, a failed DKMS build and a second run lose nothing: `resume` and `undo` both converge."""

import fcntl
import os
import shutil
import signal
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import pytest

from tests.system.roots import Root, finish, mounted

pytestmark = [pytest.mark.system, pytest.mark.network]
KILLED = str(Path(__file__).with_name("killed.py"))
RX_7900 = "1002:744c"


@pytest.fixture
def root(system):
    made = system("zorin")
    made.sh("useradd --no-user-group ann")
    made.variables = {"SUDO_USER": "ann"}
    return made


def install(root: Root) -> tuple[str, ...]:
    """A repository, packages, a DKMS module, a drop-in file and a group."""
    return ("install", "driver==6.4.2", *root.machine(RX_7900, None))


def outcome(root: Root) -> dict[str, str]:
    """Without gpurig's records, whose names differ from run to run."""
    return {name: value for name, value in root.snapshot().items() if not name.startswith("var/lib/gpurig")}


@contextmanager
def aside(root: Root, *layer: str):
    """What happens in here, to the root and to the journal, is thrown away afterwards."""
    folder, kept = root.path.with_name("aside"), root.path.with_name("kept")
    root.state.mkdir(exist_ok=True)
    shutil.copytree(root.state, kept)
    with mounted(folder, "-t", "tmpfs", "tmpfs", *layer):
        for name in ("upper", "work"):
            (folder / name).mkdir()
        layers = f"lowerdir={root.path},upperdir={folder}/upper,workdir={folder}/work"
        with mounted(root.path, "-t", "overlay", "overlay", "-o", layers):
            yield folder
    shutil.rmtree(root.state)
    kept.rename(root.state)


def was_killed(root: Root, when: str, entry: int, *command: str) -> bool:
    child = root.start(*command, launcher=(KILLED, when, str(entry)))
    _, stderr = child.communicate()
    assert child.returncode in (0, -signal.SIGKILL), stderr
    return child.returncode != 0


def test_a_kill_at_every_journal_boundary(root):
    pristine = root.snapshot()
    with aside(root):
        root.gpurig(*install(root))
        complete = outcome(root)
        entries = len(next(root.state.glob("journals/*")).read_text().splitlines())

    # A resumed run first notes that it is running, so each of these gets one entry further than the last.
    assert was_killed(root, "after", 1, *install(root))
    undone, kills = set(), 0
    while was_killed(root, ("before", "after")[kills % 2], 2, "resume"):
        kills += 1
        states = root.gpurig("history")["runs"][0]["changes"], root.snapshot()
        if (seen := repr(states)) not in undone:
            undone.add(seen)
            with aside(root):
                root.gpurig("undo", "--yes")
                assert root.snapshot() == pristine
    assert kills == 2 * (entries - 2)
    assert outcome(root) == complete

    # An undo first notes again the step that it was at.
    for kills in count():
        if not was_killed(root, ("before", "after")[kills % 2], 2, "undo", "--yes"):
            break
    assert kills >= 8
    assert root.snapshot() == pristine


def test_a_run_that_was_half_undone_can_be_resumed(root):
    root.gpurig(*install(root))
    complete = outcome(root)
    assert was_killed(root, "before", 8, "undo", "--yes")
    assert "amdgpu-dkms" not in root.packages()
    root.gpurig("resume")
    assert outcome(root) == complete


def test_a_full_disk(root):
    pristine, causes = root.snapshot(), []
    with aside(root, "-o", "size=64m") as disk:
        ballast = disk / "ballast"
        ballast.write_bytes(bytes(os.statvfs(disk).f_bavail * os.statvfs(disk).f_frsize))
        command = install(root)
        for more_room in (0, 40_000, 150_000, 400_000, 50_000_000):
            os.truncate(ballast, ballast.stat().st_size - more_room)
            child = root.start(*command)
            child.wait()
            if child.returncode == 0:
                break
            causes.append(finish(child, 4)["findings"][0]["cause"])
            command = ("resume",)
        assert len(causes) > 1 and set(causes) == {"disk-full"}
        assert "installed" in root.sh("dkms status")
        root.gpurig("undo", "--yes")
        assert root.snapshot() == pristine


def test_a_full_disk_under_the_journal(root):
    pristine = root.snapshot()
    with mounted(root.state, "-t", "tmpfs", "tmpfs", "-o", "size=4k"):
        (root.state / "ballast").write_bytes(bytes(4096))
        assert root.gpurig(*install(root), exits=4)["findings"][0]["cause"] == "disk-full"
    assert root.snapshot() == pristine


def test_a_failed_dkms_build(root):
    pristine = root.snapshot()
    root.write("/var/tmp/break-dkms", "")
    failure = root.gpurig(*install(root), exits=4)["findings"][0]
    assert failure["cause"] == "dkms-build-failed"
    assert any("follow_pfn" in line for line in failure["evidence"])
    with aside(root):
        root.gpurig("undo", "--yes")
        assert root.snapshot() == pristine
    root.at("/var/tmp/break-dkms").unlink()
    root.gpurig("resume")
    assert "installed" in root.sh("dkms status")
    root.gpurig("undo", "--yes")
    assert root.snapshot() == pristine


def test_the_package_lock_is_waited_for_and_a_second_run_is_turned_away(root, tmp_path):
    with root.at("/var/lib/dpkg/lock-frontend").open("w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        first = root.start(*install(root))
        assert any("Waiting for another package manager" in line for line in first.stderr)
        # As another user would, with a state folder of their own.
        second = root.gpurig(*install(root), exits=6, GPURIG_STATE_DIR=str(tmp_path / "other"))
        assert second["findings"][0]["cause"] == "busy"
        root.gpurig("undo", "--yes", exits=6)
    assert finish(first)["changed"]
    assert "amdgpu-dkms" in root.packages()
