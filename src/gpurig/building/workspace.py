"""A build's own folder, and running commands in it with a log and progress."""

from __future__ import annotations

import os
import re
import select
import shlex
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

import msgspec
from msgspec import Struct

from gpurig.building.folders import remove
from gpurig.building.toolchain import Command
from gpurig.core.build import duration
from gpurig.core.errors import InputError, StepError
from gpurig.core.findings import errors
from gpurig.core.sources import redact
from gpurig.core.wording import Say, size
from gpurig.host.folders import build_folder
from gpurig.host.ledger import is_bytecode, list_files, recorded_files, recording
from gpurig.host.process import NOT_FOUND
from gpurig.logs.explain import Explainer

OUT_OF_MEMORY = "build-out-of-memory"
_ERROR_LINE = re.compile(r"\berror\b|\bERROR\b|Error\b|FAILED")
_HOW_TO_RESUME = "Run the command again, or `gpurig resume` after an install: it continues where it stopped."

Watch = Callable[[str], None]

_USAGE = "usage.json"
# All that a build puts at the top of its folder. Anything else there is the user's, even if it came meanwhile.
_OWN_ENTRIES = (
    *("source", "copying", "venv", "tools", "trial", "stages", "objects", "bazel", "installed", "package"),
    *("dist", "unpacked", "result", "build.log", "jobs", _USAGE, "remote.bazelrc", "downloader.cfg"),
)
_COUNT = re.compile(r"\[([\d,]+|\+) ?/ ?([\d,]+)\]")
_SECONDS_BETWEEN_REPORTS = 30
# Its stdin is a pipe from us, which closes even when we are killed. ninja needs SIGTERM to end its own children.
_WATCHDOG = 'read -r said; [ "$said" = done ] || { kill -s TERM -- "-$1" && sleep 2 && kill -s KILL -- "-$1"; }'


class Usage(Struct, frozen=True):
    """What a build's commands took, as the kernel counted it."""

    cpu_seconds: float = 0
    job_bytes: int = 0  # the peak memory of the largest process

    def describe(self) -> str:
        return f"{duration(self.cpu_seconds)} of processor time, and at most {size(self.job_bytes)} for one job"


class Workspace:
    """A build's folder: its copy of the source, its log, and the stages that are finished."""

    def __init__(self, key: str, title: str, say: Say) -> None:
        self.title, self.say = title, say
        self.path = build_folder() / "builds" / key
        self.source, self.dist, self.log = self.path / "source", self.path / "dist", self.path / "build.log"
        self._unrecorded: list[str] = []
        self.fixes: Mapping[str, str] = {}  # by cause, where the usual advice does not hold for the build's own tools

    @property
    def is_started(self) -> bool:
        return self.source.exists()

    @property
    def usage(self) -> Usage:
        try:
            return msgspec.json.decode((self.path / _USAGE).read_bytes(), type=Usage)
        except (OSError, msgspec.DecodeError):
            return Usage()

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record what the block writes into the folder, and remember what someone else has put there."""
        recorded = recorded_files(self.path)
        self._unrecorded = [path for path, _ in list_files(self.path) if path not in recorded and not is_bytecode(path)]
        with recording(self.path, _OWN_ENTRIES):
            yield

    def clear(self, folder: Path) -> None:
        """Remove what an unfinished stage left. Raises InputError if someone has added or edited a file in there."""
        if found := next((path for path in self._unrecorded if path.startswith(f"{folder}/")), None):
            raise InputError(
                f"The build of {self.title} has to empty {folder}, and gpurig has no record of {found}.",
                "Move that folder away, and run the command again.",
            )
        remove(folder)

    def has_finished(self, stage: str) -> bool:
        return (self.path / "stages" / stage).exists()

    def run_once(self, stage: str, work: Callable[[], object]) -> None:
        """Do the work unless an earlier run finished it. If interrupted, it starts again."""
        if not self.has_finished(stage):
            work()
            stamp = self.path / "stages" / stage
            stamp.parent.mkdir(parents=True, exist_ok=True)
            stamp.touch()

    def note(self, text: str) -> None:
        """Tell the user, and write it to the log."""
        self.path.mkdir(parents=True, exist_ok=True)
        with self.log.open("a", encoding="utf-8") as log:
            log.write(f"### {redact(text)}\n")
        self.say(text)

    def run(self, activity: str, argv: Command, cwd: Path, env: Mapping[str, str], watch: Watch | None = None) -> None:
        """Run a command, and raise a StepError that explains its output if it fails.

        `activity` is a word such as "Compiling". `watch` sees each line.
        """
        explainer, progress = Explainer(), Progress(f"{activity} {self.title}", self.say)
        stream, last, error_lines = explainer.stream(), list[str](), list[str]()
        self.path.mkdir(parents=True, exist_ok=True)
        with self.log.open("a", encoding="utf-8", buffering=1) as log:

            def read(line: str) -> None:
                if line := redact(line.rstrip()):
                    log.write(line + "\n")
                    stream.feed(line.encode() + b"\n")
                    progress.read(line)
                    last[:] = [*last[-5:], line[:300]]
                    if len(error_lines) < 5 and len(line) < 1000 and _ERROR_LINE.search(line):
                        error_lines.append(line[:300])
                    if watch:
                        watch(line)

            log.write(f"### {datetime.now():%F %T} {activity}: {redact(shlex.join(map(str, argv)))}\n")
            try:
                code, used = _run_watched(argv, cwd, env, read, progress.tick)
            except KeyboardInterrupt:
                self.note(f"Stopped {self.title}. {_HOW_TO_RESUME}")
                raise
        before = self.usage
        total = Usage(round(before.cpu_seconds + used.cpu_seconds, 1), max(before.job_bytes, used.job_bytes))
        (self.path / _USAGE).write_bytes(msgspec.json.encode(total))
        if code:
            raise self._explain_failure(activity, code, explainer, tuple(dict.fromkeys((*error_lines, *last))))

    def _explain_failure(self, activity: str, code: int, explainer: Explainer, output: tuple[str, ...]) -> StepError:
        found = errors(explainer.findings(signal_number=-code if code < 0 else None))
        summary, where = f"{activity} {self.title} failed.", f"The log is {self.log}."
        # The kernel's out-of-memory killer leaves no word when it picks the command itself.
        if code in (-signal.SIGKILL, 128 + signal.SIGKILL) or any(each.cause == "process-killed" for each in found):
            return StepError(f"{summary} It was killed, most likely for lack of memory.", where, cause=OUT_OF_MEMORY)
        if found:
            first = found[0]
            fix = f"{self.fixes.get(first.cause, first.fix)} {where} {_HOW_TO_RESUME}".strip()
            return StepError(f"{summary} {first.summary}", fix, cause=first.cause, evidence=first.evidence)
        return StepError(summary, f"{where} {_HOW_TO_RESUME}", cause="build-failed", evidence=output)


class Progress:
    """Reports the steps done and the time left, from the counts that ninja and bazel print."""

    def __init__(self, title: str, say: Say, clock: Callable[[], float] = time.monotonic) -> None:
        self.title, self.say, self.clock = title, say, clock
        self.began = self.reported = clock()
        self.first: tuple[float, int] | None = None  # when the counting started, and at what
        self.done = self.total = 0

    def read(self, line: str) -> None:
        if found := _COUNT.match(line):
            counts = (found[1].replace("+", str(self.done + 1)), found[2])  # parallel_setup.py prints + for one more
            done, self.total = (int(part.replace(",", "") or 0) for part in counts)
            done = min(done, self.total)
            starts = self.first is None or done < self.done  # a build may run ninja several times
            self.done = done
            if starts:
                self.first = (self.clock(), done)
                self._report()

    def tick(self) -> None:
        """Report if it is time to. Reports get rarer, so that a day's build does not fill the terminal."""
        if self.clock() - self.reported >= max(_SECONDS_BETWEEN_REPORTS, min((self.reported - self.began) / 10, 600)):
            self._report()

    def _report(self) -> None:
        self.reported = now = self.clock()
        if self.first is None:
            self.say(f"{self.title}: running for {duration(now - self.began)}")
            return
        since, start = self.first
        text = f"{self.title}: {self.done} of {self.total} steps"
        if self.done > start:
            text += f" in {duration(now - self.began)}"
            left = (now - since) / (self.done - start) * (self.total - self.done)
            # Small and cached files come first: a third into torch, the pace gave a quarter of the real time left.
            if left and self.done * 2 >= self.total:
                text += f", about {duration(left)} left"
        self.say(text)


def outlive_terminal(say: Say) -> Say:
    """Keep running after a hang-up. Returns a `say` that does not fail once the terminal is gone."""
    if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        signal.signal(signal.SIGHUP, _leave_terminal)

    def say_if_possible(text: str) -> None:
        try:
            say(text)
        except OSError:
            _leave_terminal()

    return say_if_possible


def _run_watched(
    argv: Command,
    cwd: Path,
    env: Mapping[str, str],
    read: Callable[[str], None],
    tick: Callable[[], None],
) -> tuple[int, Usage]:
    """Run a command that outlives the terminal but not this process, and return its exit code and what it took.

    `read` gets each line of its output, and `tick` is called about once a second. Either may raise to end it.
    """
    try:
        child = subprocess.Popen(
            [str(word) for word in argv],
            cwd=cwd,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    except OSError as error:
        read(f"{argv[0]}: {error.strerror}")
        return NOT_FOUND, Usage()
    _keep_priority(child.pid)
    watching = ["/bin/sh", "-c", _WATCHDOG, "gpurig-watchdog", str(child.pid)]
    quiet = subprocess.DEVNULL
    with (
        child,
        subprocess.Popen(
            watching, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
        ) as watchdog,
    ):
        for line in _read_lines(child, tick):
            read(line)
        _, status, used = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
        if child.returncode == 0:
            watchdog.communicate(b"done\n")
    return child.returncode, Usage(used.ru_utime + used.ru_stime, used.ru_maxrss * 1024)


def _keep_priority(pid: int) -> None:
    """Linux gives each session an equal share of the processors, so a new session would undo `nice gpurig`."""
    if niceness := os.nice(0):
        with suppress(OSError):  # a kernel without automatic groups has no such file
            Path(f"/proc/{pid}/autogroup").write_text(str(niceness), encoding="ascii")


def _read_lines(child: subprocess.Popen[bytes], tick: Callable[[], None]) -> Iterator[str]:
    """Stops when the child ends: a daemon that it started, such as sccache's server, may keep the pipe open."""
    assert child.stdout
    pipe, rest = child.stdout.fileno(), b""
    while True:
        ended = os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
        timeout = 0 if ended else 1
        if select.select([pipe], [], [], timeout)[0]:
            data = os.read(pipe, 2**16)
            if not data:
                break
        elif ended:
            break
        else:
            data = b""
        *lines, rest = (rest + data).replace(b"\r", b"\n").split(b"\n")
        yield from (line.decode(errors="replace") for line in lines)
        tick()
    yield rest.decode(errors="replace")


def _leave_terminal(*_: object) -> None:
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        with suppress(OSError):
            if descriptor == 0 or not os.path.isfile(f"/proc/self/fd/{descriptor}"):  # noqa: PTH113
                os.dup2(nothing, descriptor)
    os.close(nothing)
