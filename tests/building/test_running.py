"""Jobs, progress, failures and a lost terminal, with real processes."""

import os
import pty
import subprocess
import sys

import pytest
from msgspec.structs import replace

from gpurig.building.compile import list_cpu_flags
from gpurig.building.resources import check_resources
from gpurig.building.workspace import Progress, Workspace
from gpurig.core.build import Build, Estimate, Recipe, jobs_for
from gpurig.core.errors import GpurigError, StepError
from gpurig.core.machine import Cpu, Machine, Os
from gpurig.host.ledger import find_unrecorded_file
from tests.building.helpers import wait_for, working_in
from tests.support.machines import AVX2, NO_AVX

GB = 10**9


@pytest.mark.parametrize(("cores", "memory", "jobs"), [(64, 16 * GB, 4), (4, 256 * GB, 4), (8, GB, 1), (None, None, 1)])
def test_jobs_follow_the_memory(cores, memory, jobs):
    assert jobs_for(Estimate(job_bytes=3 * GB), cores, memory) == jobs


@pytest.mark.parametrize(
    ("first", "later"), [("[500/1100] a.o", "[600/1100] b.o"), ("[500 / 900] x", "[600 / 1,100] y")]
)
def test_the_time_left_comes_from_this_runs_own_pace(first, later):
    now, said = [0.0], []
    progress = Progress("torch", said.append, lambda: now[0])
    progress.read(first)
    now[0] = 2160
    progress.read(later)
    progress.tick()
    progress.tick()
    assert said[1:] == ["torch: 600 of 1100 steps in 36 minutes, about 3 hours left"]


def test_files_that_are_reported_one_by_one_are_counted():
    progress = Progress("apex", lambda _: None)
    for line in ("[+/3] a.o", "a warning", "[+/3] b.o"):
        progress.read(line)
    assert (progress.done, progress.total) == (2, 3)


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (
            "echo 'unsupported GNU version! gcc versions later than 11 are not supported!'; exit 1",
            "compiler-unsupported",
        ),
        ("kill -9 $$", "build-out-of-memory"),
        ("echo 'a.cc:1: error: no such thing'; seq 50; exit 2", "build-failed"),
    ],
)
def test_a_failure_is_explained_and_logged_without_passwords(script, cause, tmp_path):
    workspace = Workspace("key", "it", print)
    with pytest.raises(StepError) as raised:
        workspace.run("Compiling", ["sh", "-c", f"echo https://me:$WORD@host/; {script}"], tmp_path, {"WORD": "secret"})
    assert raised.value.cause == cause
    assert str(workspace.log) in raised.value.fix
    assert cause != "build-failed" or "no such thing" in raised.value.evidence[0]
    assert "https://host/" in workspace.log.read_text()
    assert "secret" not in workspace.log.read_text()


def test_a_build_that_is_stopped_says_how_to_go_on(tmp_path):
    def interrupt(line):
        raise KeyboardInterrupt

    said = []
    with pytest.raises(KeyboardInterrupt):
        Workspace("key", "it", said.append).run("Compiling", ["sh", "-c", "echo a"], tmp_path, {}, interrupt)
    assert "continues where it stopped" in said[-1]


@pytest.mark.parametrize(
    ("name", "march", "variables", "last"),
    [
        ("torch", "nehalem", {}, "popcnt"),
        ("torch", "nehalem", {"CXXFLAGS": "-march=native"}, None),
        ("apex", "haswell", {}, "movbe"),
        ("apex", "nehalem", {}, None),
    ],
)
def test_the_cpu_flags_are_recorded_only_where_they_are_certain(name, march, variables, last):
    build = Build(name=name, version="1", python="3.11", march=march, source=None, recipe=Recipe(builder="torch"))
    flags = list_cpu_flags(replace(build, variables=variables))
    assert (flags and flags[-1]) == last


def test_the_time_left_is_not_told_from_the_first_steps():
    now, said = [0.0], []
    progress = Progress("torch", said.append, lambda: now[0])
    progress.read("[1/1240] a.o")
    now[0] = 1200
    progress.read("[434/1240] b.o")
    progress.tick()
    assert said[1:] == ["torch: 434 of 1240 steps in 20 minutes"]


def test_the_tools_own_advice_replaces_the_usual(tmp_path):
    workspace = Workspace("key", "it", print)
    workspace.fixes = {"toolkit-not-found": "Name its folder."}
    script = "echo 'a.cu:1:10: fatal error: nvml.h: No such file or directory'; exit 1"
    with pytest.raises(StepError) as raised:
        workspace.run("Compiling", ["sh", "-c", script], tmp_path, {})
    assert raised.value.fix.startswith("Name its folder. The log is")


RUN = """
import fcntl, os, pathlib, sys, termios
from gpurig.building.workspace import Workspace, outlive_terminal
if os.isatty(0):
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
workspace = Workspace("key", "it", outlive_terminal(lambda text: print(text, flush=True)))
workspace.run("Compiling", ["sh", "-c", sys.argv[1]], pathlib.Path("work"), os.environ)
print("finished", flush=True)
"""
WAITS = "touch started; until [ -e go ]; do sleep 0.1; done; echo '[1/2] on'; touch ended"


def test_a_build_outlives_its_terminal(tmp_path):
    (work := tmp_path / "work").mkdir()
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen([sys.executable, "-c", RUN, WAITS], start_new_session=True, **streams) as process:
        os.close(theirs)
        wait_for((work / "started").exists, process)
        os.close(ours)
        (work / "go").touch()
    assert process.returncode == 0
    assert (work / "ended").exists()


def test_no_compiler_outlives_gpurig(tmp_path):
    (work := tmp_path / "work").mkdir()
    with subprocess.Popen([sys.executable, "-c", RUN, f"({WAITS}) & wait"], stdin=subprocess.DEVNULL) as process:
        wait_for((work / "started").exists, process)
        process.kill()
    assert wait_for(lambda: not working_in(work))


def host(memory=64 * GB, flags=AVX2, glibc="2.36") -> Machine:
    return Machine(os=Os(glibc=glibc), cpu=Cpu(arch="x86_64", flags=tuple(flags)), memory_bytes=memory)


@pytest.mark.parametrize(
    ("facts", "here", "cause"),
    [
        ({"estimate": Estimate(disk_bytes=10**9 * GB)}, host(), "disk-full"),
        ({"estimate": Estimate(job_bytes=5 * GB)}, host(memory=2 * GB), "build-out-of-memory"),
        ({"march": "haswell"}, host(flags=NO_AVX), "cpu-lacks-instructions"),
        ({"glibc": None}, host(glibc="2.39"), "glibc-too-old"),
    ],
)
def test_what_would_end_a_build_is_found_first(facts, here, cause, monkeypatch):
    monkeypatch.delenv("GPURIG_IGNORE_ESTIMATES")
    plain = {"name": "torch", "version": "2.6.0", "python": "3.12", "source": None, "glibc": "2.17"}
    build = Build(**plain | facts, recipe=Recipe(builder="torch"))
    with pytest.raises(GpurigError) as raised:
        list(check_resources([build], host(), here, set()))
    assert raised.value.cause == cause


def test_processor_time_and_memory_add_up_over_the_commands(tmp_path):
    workspace = Workspace("key", "it", print)
    for megabytes in (200, 1):
        inner = f"{sys.executable} -c \"b'x' * {megabytes} * 10**6\"; true"
        before = workspace.usage
        workspace.run("Compiling", ["sh", "-c", inner], tmp_path, {})
        assert workspace.usage.cpu_seconds >= before.cpu_seconds
    assert workspace.usage.job_bytes > 200 * 10**6


@pytest.mark.system
def test_a_nice_build_stays_nice_in_its_own_session(tmp_path):
    (tmp_path / "work").mkdir()
    script = "until grep -v 'nice 0$' /proc/self/autogroup > seen || [ $((n += 1)) = 100 ]; do sleep 0.1; done"
    subprocess.run(["nice", "-n", "40", sys.executable, "-c", RUN, script], stdin=subprocess.DEVNULL, check=True)
    assert (tmp_path / "work/seen").read_text().split()[-1] == "19"


def test_a_stage_that_starts_again_never_takes_a_users_file_with_it():
    workspace = Workspace("key", "it", print)
    with workspace.recording():
        for folder in (workspace.dist, workspace.path / "venv"):
            folder.mkdir(parents=True)
            (folder / "ours").touch()
    (workspace.dist / "mine.whl").touch()

    with workspace.recording():
        workspace.clear(workspace.path / "venv")
        with pytest.raises(GpurigError, match=r"mine\.whl"):
            workspace.clear(workspace.dist)
    assert (workspace.dist / "mine.whl").exists()
    assert not (workspace.path / "venv").exists()


def test_a_file_saved_beside_the_log_while_it_compiles_is_the_users():
    workspace = Workspace("key", "it", print)
    with workspace.recording():
        workspace.note("Compiling")
        (workspace.path / "notes.txt").touch()
    assert find_unrecorded_file(workspace.path) == str(workspace.path / "notes.txt")
