"""gpurig plan"""

from typing import Any

import click

from gpurig.cli import output, request_options
from gpurig.model.errors import NothingFitsError


@click.command("plan")
@request_options.specs
@click.option("--all", "every", is_flag=True, help="Tabulate every release against the machine.")
def command(every: bool, **given: Any) -> int:
    """Show what `install` would do, and why. Changes nothing.

    \b
    Examples:
      gpurig plan torch torchvision
      gpurig plan 'tensorflow==2.10.*' --machine node.json --json
      gpurig plan jax --all
    """
    from msgspec.structs import asdict

    from gpurig.planning.reasons import every_build

    planner = request_options.planner_of(given)
    plan = planner.plan()
    if given["as_json"]:
        output.print_json(asdict(plan) | {"releases": every_build(planner.choice)} if every else plan)
    else:
        from gpurig.cli import plan_view

        if every:
            plan_view.print_table(every_build(planner.choice), plan)
            output.say()
        plan_view.print_plan(plan, planner.question.machine, verbose=given["verbose"])
    return NothingFitsError.exit_code if plan.route == "none" else 0
