"""gpurig probe"""

from pathlib import Path

import click

from gpurig.cli import options, output
from gpurig.jobs.machine import load_machine


@click.command("probe")
@options.machine
@options.root
@options.as_json
@options.offline
@options.verbose
def command(machine_files: tuple[Path, ...], root: Path | None, as_json: bool, offline: bool, verbose: bool) -> None:
    """Show what this machine has. Needs no driver, vendor tool, network or root.

    \b
    Examples:
      gpurig probe
      gpurig probe --json > node.json
      gpurig probe --machine bug-report.md
      gpurig probe --root /mnt/image
    """
    machine = load_machine(machine_files, root)
    if as_json:
        output.print_json(machine)
        return
    from gpurig.cli import machine_view

    output.say(machine_view.headline(machine), bold=True)
    output.say()
    for label, text in machine_view.details(machine):
        output.say(f"{label:<15}{text}")
    if verbose and machine.cpu.flags:
        output.say(f"{'CPU flags':<15}{' '.join(machine.cpu.flags)}")
