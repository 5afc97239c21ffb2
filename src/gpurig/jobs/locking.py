"""Pin a plan's packages to files, taking the next build where an index is down or the frameworks conflict."""

from msgspec.structs import replace

from gpurig.apply import runner
from gpurig.apply.context import Context
from gpurig.installers import wheels
from gpurig.installers.uv import ConflictError
from gpurig.jobs.planner import Planner
from gpurig.model.actions import InstallConda, InstallWheels
from gpurig.model.errors import NetworkError
from gpurig.model.plan import Plan
from gpurig.resolve.rank import is_installed

_MOST_CONFLICTS = 4


def locked(plan: Plan, planner: Planner, context: Context) -> Plan:
    """Wheels that go on top of conda packages or a build stay open: they are resolved once those are there."""
    conflicts = 0
    while True:
        try:
            return pinned(planner.completed(plan), context)
        except wheels.IndexDownError as error:
            if all(is_installed(candidate, planner.question.target) for candidate in planner.choice.chosen):
                raise  # an outage is no reason to swap a build that is there
            index = next(c.offer.package.index for c in planner.choice.chosen if c.offer.vendor_index)
            planner.rule_out(index, error.finding)
            following = planner.plan()
            if not costs_no_more(following, plan):
                raise NetworkError(f"{error} No other index has a build that fits.", error.fix) from None
            context.say(f"{error} Taking the next build that fits.")
        except ConflictError as error:
            conflicts += 1
            if len(planner.choice.chosen) < 2 or conflicts > _MOST_CONFLICTS:
                raise
            last = planner.choice.chosen[-1].offer
            planner.rule_out(last.key, replace(error.finding, summary=f"{last.title} conflicts with the rest."))
            following = planner.plan()
            if not costs_no_more(following, plan):
                raise
        plan = following


def costs_no_more(following: Plan, plan: Plan) -> bool:
    """A fallback never brings a driver change or a compile that the first plan did without."""

    def costly(of: Plan) -> set[str]:
        return {step.summary for step in of.steps if step.root or step.purpose == "build"}

    return following.route != "none" and costly(following) <= costly(plan)


def pinned(plan: Plan, context: Context, *, whole: bool = False) -> Plan:
    """With `whole`, wheels on top of conda packages are locked too, against the versions that conda will bring."""
    waits, from_conda = False, {}
    for number, step in enumerate(plan.steps):
        action = step.action
        if isinstance(action, InstallConda):
            from gpurig.installers import conda

            files = action.locked or conda.lock(action, context.environment.path / action.folder, context.sources)
            plan = plan.with_action(number, replace(action, locked=files))
            if not action.folder:
                from_conda = {file.name: file.version for file in files if file.version.replace(".", "").isdigit()}
                waits = waits or (not whole and runner.pending([plan.steps[number]], context))
        elif isinstance(action, InstallWheels) and action.locked is None and not waits:
            context.say("Resolving the packages")
            files = wheels.lock(
                replace(action, prefer=from_conda | action.prefer), context.environment, context.sources
            )
            plan = plan.with_action(number, replace(action, locked=files))
        waits = waits or (step.purpose == "build" and runner.pending([step], context))
    return plan
