"""Run a command as if gpurig were not there, reading what it prints in case it fails."""

import errno
import os
import shutil
import signal
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from msgspec import Struct

from gpurig.diagnose.logs import Explainer
from gpurig.host.environment import find_environment
from gpurig.host.relay import Relay
from gpurig.model.errors import InputError
from gpurig.model.findings import Finding
from gpurig.model.machine import Machine

_FORWARDED = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
_WATCHED = {*_FORWARDED, signal.SIGCHLD, signal.SIGWINCH}
_FROM_KERNEL = 0x80  # si_code of a signal from the terminal, which the whole process group gets
_SIGNALLED = 128


class Outcome(Struct, frozen=True):
    code: int  # as a shell gives it: 128 plus the number of a fatal signal
    findings: tuple[Finding, ...] = ()


class CannotRunError(InputError):
    """Exits as a shell does, so that 2 remains free for the command's own use."""

    exit_code = 126


class NoSuchCommandError(CannotRunError):
    exit_code = 127


def variables_for(env: str | None) -> dict[str, str]:
    """With no --env and no environment to be found, the command runs as it would without gpurig."""
    environment = find_environment(env)
    return dict(os.environ) if env is None and environment.kind is None else environment.require().activated()


def run(argv: Sequence[str], variables: Mapping[str, str], machine: Callable[[], Machine]) -> Outcome:
    """`machine` is called only for a failure that is recognised, so that any other run pays for no probe."""
    explainer = Explainer()
    # Blocked before the relay's thread starts, so that only sigwaitinfo receives them.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _WATCHED)
    # Were SIGCHLD ignored, the kernel would discard the exit status.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        relay = Relay(lambda: explainer.stream().feed)
        try:
            child = _spawn(argv, variables, relay.child_ends, mask)
            relay.start()
            status, stopped = _wait(child, relay)
        finally:
            relay.finish()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    code = _SIGNALLED - status if status < 0 else status
    if relay.write_error:
        # The command wrote to the relay, so it could not notice this itself.
        cause = "disk-full" if relay.write_error.errno in (errno.ENOSPC, errno.EDQUOT) else "output-lost"
        summary = f"The command's output could not be written: {relay.write_error.strerror}."
        return Outcome(code or 1, (Finding(cause, "error", summary, fix="Send it somewhere else."),))
    if code in (0, _SIGNALLED + signal.SIGPIPE) or stopped:
        return Outcome(code)
    # A shell between us and the program reports its death as 128 + N.
    fatal = code - _SIGNALLED if code > _SIGNALLED else None
    findings = explainer.findings(signal_number=fatal)
    if findings:
        # A probe that fails must not cost the command its exit code.
        with suppress(Exception):
            findings = explainer.findings(machine())
    return Outcome(code, findings)


def _spawn(
    argv: Sequence[str], variables: Mapping[str, str], outputs: Mapping[int, int], mask: set[int | signal.Signals]
) -> int:
    program = argv[0] if os.sep in argv[0] else shutil.which(argv[0], path=variables.get("PATH"))
    if not program or not os.path.lexists(program):
        raise NoSuchCommandError(
            f"There is no command {argv[0]!r} in the environment or on PATH.", "Check its name, or --env."
        )
    try:
        return os.posix_spawn(
            program,
            list(argv),
            variables,
            file_actions=[(os.POSIX_SPAWN_DUP2, end, target) for target, end in outputs.items()],
            setsigmask=mask,
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),  # Python ignores these two
        )
    except OSError as error:
        missing = error.errno == errno.ENOENT
        raise CannotRunError(
            f"Cannot run {program}: {'its interpreter or link target is missing' if missing else error.strerror}.",
            "Check that it is an executable program. For a script: `gpurig run -- python SCRIPT`.",
        ) from None


def _wait(child: int, relay: Relay) -> tuple[int, bool]:
    """The child's exit status, negative for a signal, and whether someone asked it to stop."""
    stopped = False
    while True:
        received = signal.sigwaitinfo(_WATCHED)
        if received.si_signo == signal.SIGCHLD:
            done, status = os.waitpid(child, os.WNOHANG)
            if done:
                return os.waitstatus_to_exitcode(status), stopped
        elif received.si_signo == signal.SIGWINCH:
            relay.resize()
            os.kill(child, signal.SIGWINCH)
        else:
            stopped = stopped or received.si_signo in (signal.SIGINT, signal.SIGTERM)
            # A hang-up goes to the session's leader alone, which may be this process.
            if received.si_code != _FROM_KERNEL or received.si_signo == signal.SIGHUP:
                os.kill(child, received.si_signo)
