"""Print the groups of a folder of machine files."""

from __future__ import annotations

from collections.abc import Sequence

from gpurig.cli import output
from gpurig.commands import fleet
from gpurig.core.plan import Plan


def print_group_heading(groups: Sequence[fleet.Group], position: int, *, err: bool) -> None:
    title = "One build fits all"
    if len(groups) > 1:
        title = f"Group {position + 1} of {len(groups)}"
    if position:
        output.say(err=err)
    output.say(f"{title}: {fleet.abbreviate_names(groups[position].machines, 6)}", bold=True, err=err)


def print_groups_json(groups: Sequence[fleet.Group], plans: Sequence[Plan]) -> None:
    """The largest group's plan, and under "groups" every group's."""
    entries = [{"machines": group.machines, "plan": each} for group, each in zip(groups, plans, strict=True)]
    output.print_json(plans[0], groups=entries)
