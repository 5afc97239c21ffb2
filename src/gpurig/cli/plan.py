"""`gpurig plan`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from gpurig.cli import fleet_view, options, output, plan_view
from gpurig.cli.arguments import Arguments, mentioning_project
from gpurig.commands import export, fleet, plan
from gpurig.core.errors import InputError, NothingFitsError
from gpurig.core.plan import Plan
from gpurig.core.sources import redact
from gpurig.host import outputs
from gpurig.planning import reasons

_FORMS = ("sh", "powershell", "dockerfile", "ansible", "requirements", "pyproject")


@click.command("plan")
@options.specs
@click.option("--all", "every", is_flag=True, help="Tabulate every release against the machine.")
@click.option(
    "--export", "form", type=click.Choice(_FORMS, False), help="Print the plan in a form that needs no gpurig."
)
@click.option("--base-image", metavar="IMAGE", help="For --export dockerfile. Default: ubuntu:24.04.")
@click.option("--urls", is_flag=True, help="List the files to download, for `install --find-links`.")
@click.option(
    "--out", metavar="FILE", type=click.Path(path_type=Path), help="Save a locked plan, for `install --plan`."
)
def plan_command(
    every: bool, form: str | None, base_image: str | None, urls: bool, out: Path | None, **shared: Any
) -> int:
    """Show what `install` would do, and why. Changes nothing.

    \b
    Examples:
      gpurig plan torch torchvision
      gpurig plan 'tensorflow==2.10.*' --machine node.json --json
      gpurig plan jax --all
      gpurig plan torch --machine nodes/
      gpurig plan torch --export dockerfile > Dockerfile
    """
    arguments = Arguments(**shared)
    if sum(map(bool, (every, form, urls))) > 1 or (base_image and form != "dockerfile"):
        raise InputError(
            "Those options do not go together.",
            "Give one of --all, --export and --urls; --base-image is for a Dockerfile.",
        )
    if out:
        arguments.refuse_input_as_output(out)
    folder = arguments.find_fleet_folder()
    if form:
        return _export(arguments, folder, form, base_image, out)
    if urls or out:
        return _save(arguments, folder, urls, out)
    if folder:
        return _plan_fleet(arguments, folder)

    request = arguments.read_request_or_project()
    with mentioning_project(request):
        proposal = plan.plan(request, arguments.settings)
    tables = {}
    if every and not plan.is_system_only(request):
        tables["releases"] = reasons.every_build(proposal.choice)
    if arguments.as_json:
        output.print_json(proposal.plan, **tables)
    else:
        if tables.get("releases"):
            plan_view.print_table(tables["releases"], proposal.plan)
            output.say()
        plan_view.print_plan(proposal.plan, proposal.inputs.machine, verbose=arguments.verbose)
    return _exit_code([proposal.plan])


def _export(arguments: Arguments, folder: Path | None, form: str, base_image: str | None, out: Path | None) -> int:
    if folder:
        exported = fleet.export_fleet(folder, arguments.read_packages_or_project(), arguments.settings, form)
    else:
        exported = export.export(arguments.read_request_or_project(), arguments.settings, form, base_image)
    _print_export(exported, arguments, out)
    return 0


def _save(arguments: Arguments, folder: Path | None, urls: bool, out: Path | None) -> int:
    """--urls, or else --out alone."""
    if folder:
        proposal = fleet.plan_fleet_for_saving(folder, arguments.read_packages_or_project(), arguments.settings)
    else:
        proposal = export.plan_for_saving(arguments.read_request_or_project(), arguments.settings)
    if urls or out is None:
        files = export.list_downloads(proposal)
        text = "".join(f"{file.url}\n" for file in files)
        _print_export(export.Export(proposal.plan, text), arguments, out, files=files)
    elif arguments.as_json:
        output.print_json(export.save_plan(proposal, out))
    else:
        plan_view.print_plan(export.save_plan(proposal, out), proposal.inputs.machine, verbose=arguments.verbose)
        output.say(f"\nSaved as {out}, for the install command's --plan.")
    return 0


def _print_export(exported: export.Export, arguments: Arguments, out: Path | None, **json_keys: object) -> None:
    """To --out, or else to stdout."""
    if out:
        outputs.write_output(out, redact(exported.text))
    if arguments.as_json:
        output.print_json(exported.plan, export=exported.text, **json_keys)
    elif not out:
        click.echo(redact(exported.text), nl=False, color=True)
    output.print_findings((finding for finding in exported.plan.findings if finding.severity != "note"), err=True)


def _plan_fleet(arguments: Arguments, folder: Path) -> int:
    groups = fleet.plan_fleet(folder, arguments.read_packages_or_project(), arguments.settings)
    plans = [group.proposal.plan for group in groups]
    if arguments.as_json:
        fleet_view.print_groups_json(groups, plans)
    else:
        for position, group_plan in enumerate(plans):
            fleet_view.print_group_heading(groups, position, err=False)
            plan_view.print_plan(group_plan, None, verbose=arguments.verbose)
    return _exit_code(plans)


def _exit_code(plans: Sequence[Plan]) -> int:
    if any(each.route == "none" for each in plans):
        return NothingFitsError.exit_code
    return 0
