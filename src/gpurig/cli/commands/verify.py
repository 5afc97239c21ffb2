"""gpurig verify"""

from pathlib import Path

import click

from gpurig.cli import options, output, request_options
from gpurig.model.errors import VerificationError
from gpurig.model.needs import Device


@click.command("verify", short_help="Compute on every GPU, and compare with the CPU.")
@options.env
@options.machine
@request_options.device
@request_options.timeout
@options.offline
@options.as_json
@options.verbose
def command(
    env: str | None,
    machine_files: tuple[Path, ...],
    device: Device | None,
    timeout: float | None,
    offline: bool,
    as_json: bool,
    verbose: bool,
) -> int:
    """Compute on every GPU in an environment, and compare with the CPU.

    \b
    Examples:
      gpurig verify
      gpurig verify --env tf210 --json
    """
    from gpurig.cli import plan_view
    from gpurig.host.environment import find_environment
    from gpurig.jobs.machine import load_machine
    from gpurig.jobs.verify import verify_environment

    machine = load_machine(machine_files)
    outcome = verify_environment(
        find_environment(env), machine, foreign=bool(machine_files), device=device, timeout=timeout
    )
    if as_json:
        output.print_json(outcome)
    else:
        plan_view.print_results(outcome.results, outcome.findings, verbose=verbose)
    return 0 if outcome.ok else VerificationError.exit_code
