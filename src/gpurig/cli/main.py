"""The entry point: finds the command, and turns every failure into a message and an exit code."""

import importlib
import os
import signal
import sys
from contextlib import suppress
from itertools import takewhile

import click

from gpurig.cli import output
from gpurig.core import wording
from gpurig.core.errors import GpurigError, InputError
from gpurig.host import folders, portable

# The module of gpurig.cli that defines each command, as NAME_command. It is imported only when it is asked for.
COMMANDS = {
    "build": "build",
    "bundle": "build",
    "cache": "housekeeping",
    "check": "diagnosis",
    "clone": "install",
    "completion": "housekeeping",
    "doctor": "doctor",
    "explain": "diagnosis",
    "history": "housekeeping",
    "install": "install",
    "plan": "plan",
    "probe": "probe",
    "resume": "housekeeping",
    "run": "diagnosis",
    "schema": "housekeeping",
    "selftest": "diagnosis",
    "undo": "housekeeping",
    "upgrade": "install",
    "verify": "diagnosis",
}


class LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            raise InputError(
                f"There is no command {cmd_name!r}.", wording.did_you_mean(cmd_name, COMMANDS) or "See `gpurig --help`."
            )
        command: click.Command = getattr(
            importlib.import_module(f"gpurig.cli.{COMMANDS[cmd_name]}"), f"{cmd_name}_command"
        )
        return command


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="gpurig")
def gpurig() -> None:
    """Get PyTorch, TensorFlow, JAX and the packages around them really working on this machine's GPU.

    \b
    Examples:
      gpurig install torch torchvision
      gpurig plan tensorflow --machine node.json
    """


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    portable.use_utf8_streams()
    code = invoke(sys.argv[1:])
    # Tearing the interpreter down takes a tenth of a short run, and rattler's threads can crash during it.
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(OSError):
            stream.flush()
    os._exit(code)


def invoke(args: list[str]) -> int:
    """Run one command line. A command returns its exit code, or None for 0."""
    own_args = list(takewhile(lambda argument: argument != "--", args))
    try:
        code: int | None = gpurig.main(args, prog_name="gpurig", standalone_mode=False, windows_expand_args=False)
        if sys.stdout:
            sys.stdout.flush()
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return InputError.exit_code
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + portable.SIGPIPE
    except (Exception, KeyboardInterrupt) as error:
        failure = folders.explain_path_failure(error, own_args) or _as_failure(error)
        output.failure(failure, as_json="--json" in own_args)
        return failure.exit_code
    return code or 0


def _as_failure(error: BaseException) -> GpurigError:
    if isinstance(error, GpurigError):
        return error
    if isinstance(error, click.ClickException):
        command = "gpurig"
        if context := getattr(error, "ctx", None):
            command = context.command_path
        return InputError(error.format_message(), f"See `{command} --help`.")
    if isinstance(error, KeyboardInterrupt | click.Abort):
        interrupted = GpurigError("Interrupted.", "`gpurig history` shows what was done.", cause="interrupted")
        interrupted.exit_code = 130
        return interrupted
    if os.environ.get("GPURIG_DEBUG"):
        raise error
    return GpurigError(
        f"This is a bug in gpurig: {type(error).__name__}: {error}",
        "Please report it, with the traceback that GPURIG_DEBUG=1 prints.",
    )
