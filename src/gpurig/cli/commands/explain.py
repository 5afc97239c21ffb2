"""gpurig explain"""

import sys
from pathlib import Path

import click

from gpurig.cli import options, output
from gpurig.jobs.explain import STDIN, explain_files
from gpurig.model.errors import InputError
from gpurig.model.machine import Machine


@click.command("explain")
@click.argument("files", metavar="[FILE|-]...", nargs=-1)
@click.option("--log-only", is_flag=True, help="Ignore this machine: the log is from another.")
@options.machine
@options.root
@options.as_json
@options.offline
@options.verbose
def command(
    files: tuple[str, ...],
    log_only: bool,
    machine_files: tuple[Path, ...],
    root: Path | None,
    as_json: bool,
    offline: bool,
    verbose: bool,
) -> int:
    """Say what a log means: the root cause, and its fix.

    \b
    Examples:
      python train.py 2>&1 | gpurig explain
      gpurig explain build.log --machine node.json
    """
    if log_only and (machine_files or root):
        raise InputError("--log-only ignores the machine that --machine or --root gives.", "Leave one of them out.")
    machine = None if log_only else _machine(machine_files, root)
    if STDIN in (files or [STDIN]) and sys.stdin and sys.stdin.isatty():
        output.progress("Paste the log, then press Ctrl-D.")
    report = explain_files(files or (STDIN,), machine)
    if as_json:
        output.print_json(report)
    elif not report.findings:
        output.say("gpurig knows no message in this log, so its cause is unknown.")
        output.say("`gpurig verify` tests the install itself.")
    else:
        output.print_findings(report.findings)
        if verbose:
            _print_background(report.findings[0].cause)
    return 0 if report.ok else 1


def _machine(machine_files: tuple[Path, ...], root: Path | None) -> Machine:
    from gpurig.jobs.machine import load_machine

    return load_machine(machine_files, root)


def _print_background(name: str) -> None:
    from gpurig.catalog.causes import causes

    cause = causes()[name]
    output.say(f"\nAbout {name}: {cause.meaning}\nTo confirm: {cause.tell}")
