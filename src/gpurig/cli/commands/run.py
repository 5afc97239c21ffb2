"""gpurig run"""

from contextlib import suppress

import click

from gpurig.cli import options, output
from gpurig.jobs.run import run, variables_for
from gpurig.model.errors import InputError
from gpurig.model.machine import Machine


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.argument("argv", metavar="-- COMMAND...", nargs=-1, type=click.UNPROCESSED)
@options.env
def command(argv: tuple[str, ...], env: str | None) -> int:
    """Run a command in the environment, and explain it if it fails.

    Input, output, signals and the exit code pass through. The explanation goes to standard error.

    \b
    Examples:
      gpurig run -- python train.py --epochs 3
      gpurig run --env tf210 -- jupyter lab
    """
    if not argv:
        raise InputError("There is no command to run.", "Give one after --: `gpurig run -- python train.py`.")
    outcome = run(argv, variables_for(env), _this_machine)
    # Harmless noise did not cause the failure, so it is not offered as its explanation.
    if findings := [finding for finding in outcome.findings if finding.cause != "harmless-noise"]:
        with suppress(OSError):
            output.say(f"\ngpurig: {argv[0]} failed with exit code {outcome.code}.", err=True, bold=True)
            output.print_findings(findings, err=True)
    return outcome.code


def _this_machine() -> Machine:
    from gpurig.jobs.machine import load_machine

    return load_machine()
