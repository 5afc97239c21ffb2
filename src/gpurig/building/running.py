"""Run a long command so that it outlives the terminal, and does not outlive us."""

import os
import select
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from gpurig.host.process import NOT_FOUND

# Its stdin is a pipe from us, which closes even when we are killed. ninja needs SIGTERM to end its own children.
_WATCHDOG = 'read -r said; [ "$said" = done ] || { kill -s TERM -- "-$1" && sleep 2 && kill -s KILL -- "-$1"; }'


def run_lines(
    argv: Sequence[str | Path],
    cwd: Path,
    env: Mapping[str, str],
    read: Callable[[str], None],
    tick: Callable[[], None],
) -> int:
    """`read` gets each line of its output, and `tick` is called every second or so. Either may raise to end it."""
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
        return NOT_FOUND
    watching = ["/bin/sh", "-c", _WATCHDOG, "gpurig-watchdog", str(child.pid)]
    quiet = subprocess.DEVNULL
    with (
        child,
        subprocess.Popen(watching, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True) as dog,
    ):
        for line in _lines(child, tick):
            read(line)
        if child.wait() == 0:
            dog.communicate(b"done\n")
    return child.returncode


def _lines(child: "subprocess.Popen[bytes]", tick: Callable[[], None]) -> Iterator[str]:
    """Until it ends: a daemon of its, such as sccache's server, may keep the pipe open."""
    assert child.stdout
    pipe, rest = child.stdout.fileno(), b""
    while True:
        ended = child.poll() is not None
        ready = bool(select.select([pipe], [], [], 0 if ended else 1)[0])
        data = os.read(pipe, 2**16) if ready else b""
        if not data and (ready or ended):
            break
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


def outlive_terminal(say: Callable[[str], None]) -> Callable[[str], None]:
    """From now on a hang-up only silences this process. Gives a `say` that bears a terminal which is gone."""
    if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        signal.signal(signal.SIGHUP, _leave_terminal)

    def careful(text: str) -> None:
        try:
            say(text)
        except OSError:
            _leave_terminal()

    return careful
