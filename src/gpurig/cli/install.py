"""The commands that change an environment: install, upgrade and clone."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace

from gpurig.cli import fleet_view, options, output
from gpurig.cli.arguments import Arguments, mentioning_project
from gpurig.commands import clone, fleet, install
from gpurig.core.errors import InputError, VerificationError
from gpurig.core.plan import Plan
from gpurig.core.request import PIN_CANNOT_RUN


@click.command("install", short_help="Choose the build that fits, install it, and prove it.")
@options.specs
@click.option(
    "--plan", "plan_file", metavar="FILE", type=click.Path(path_type=Path), help="Replay a plan from `plan --out`."
)
@click.option(
    "--bundle", metavar="FILE", type=click.Path(path_type=Path), help="Install from a bundle, with no network."
)
@options.timeout
@options.yes
@options.allow_irreversible
def install_command(plan_file: Path | None, bundle: Path | None, **shared: Any) -> int:
    """Choose the build that fits, install it, and prove it with a computation.

    A folder stands for the project in it, and no SPEC for this folder.

    \b
    Examples:
      gpurig install torch torchvision
      gpurig install 'tensorflow==2.10.*' --env tf210
      gpurig install driver cuda==12.6
      gpurig install ./project --extra server
      gpurig install -r requirements.txt --yes
      gpurig install tensorflow --find-links ./wheels
      gpurig install --bundle torch.tar
    """
    arguments = Arguments(**shared)
    folder = arguments.find_fleet_folder()
    if (plan_file and bundle) or ((plan_file or bundle) and arguments.narrows_choice):
        raise InputError(
            "A saved plan or a bundle has made its choice.", "Give it without packages and without options that choose."
        )
    conversation = arguments.start_conversation()
    if plan_file:
        outcome = install.install_saved_plan(plan_file, arguments.read_request(), arguments.settings, conversation)
    elif bundle:
        outcome = install.install_bundle(bundle, arguments.read_request(), arguments.settings, conversation)
    elif folder:
        return _install_fleet(arguments, folder)
    else:
        request = arguments.read_request_or_project()
        with mentioning_project(request):
            outcome = install.install(request, arguments.settings, conversation)
            if _agrees_to_move_pins(outcome.installation, arguments):
                outcome = install.install(replace(request, move_pins=True), arguments.settings, conversation)
    return conversation.conclude(outcome.installation, outcome.proposal.inputs.machine)


@click.command("upgrade")
@options.narrowing
@options.timeout
@options.yes
@options.allow_irreversible
def upgrade_command(**shared: Any) -> int:
    """Move an environment to the newest build that fits. It goes back if that does not verify.

    \b
    Examples:
      gpurig upgrade
      gpurig upgrade --env tf210 --refresh
    """
    arguments = Arguments(**shared)
    conversation = arguments.start_conversation()
    outcome = install.upgrade(arguments.read_request(), arguments.settings, conversation)
    return conversation.conclude(outcome.installation, outcome.proposal.inputs.machine)


@click.command("clone", short_help="Recreate an environment, perhaps with another Python.")
@click.argument("source")
@options.narrowing
@options.timeout
@options.yes
def clone_command(source: str, **shared: Any) -> int:
    """Recreate a venv, conda environment, environment.yml or requirements file as --env.

    It keeps your packages, loosens only the pins that the new Python or the machine forbids, chooses the
    framework again, and lists every difference. SOURCE is never touched.

    \b
    Examples:
      gpurig clone old-env --env new-env --python 3.12
      gpurig clone environment.yml --env ml --python 3.12
    """
    arguments = Arguments(**shared)
    conversation = arguments.start_conversation()
    outcome, differences = clone.clone(source, arguments.read_request(), arguments.settings, conversation)
    return conversation.conclude(outcome.installation, outcome.proposal.inputs.machine, differences=differences)


def _agrees_to_move_pins(result: Plan, arguments: Arguments) -> bool:
    """Only a person at a terminal is asked. --yes agrees to a plan, not to other releases than the project's."""
    offers = [finding for finding in result.findings if finding.cause == PIN_CANNOT_RUN]
    if result.route != "none" or not offers or arguments.yes or arguments.as_json:
        return False
    if not arguments.start_conversation().can_consent:
        return False
    output.progress(offers[0].summary)
    return click.confirm("Move these pins? The project's files are not changed.", default=False, err=True)


def _install_fleet(arguments: Arguments, folder: Path) -> int:
    groups = fleet.plan_fleet_install(folder, arguments.read_packages_or_project(), arguments.settings)
    conversation = arguments.start_conversation()
    results = []
    for position, group in enumerate(groups):
        fleet_view.print_group_heading(groups, position, err=arguments.as_json)
        results.append(install.install_proposal(group.proposal, conversation).installation)
        if not arguments.as_json:
            conversation.conclude(results[-1])
    if arguments.as_json:
        fleet_view.print_groups_json(groups, results)
    if all(result.ok for result in results):
        return 0
    return VerificationError.exit_code
