"""The planner of a clone: the framework afresh, around it the source's packages, and every difference."""

import re
from collections.abc import Iterator
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from gpurig.catalog.projects import framework_of
from gpurig.installers import conda, wheels
from gpurig.jobs.clone import conda_side, pip_side
from gpurig.jobs.clone.packages import Packages
from gpurig.jobs.planner import Planner
from gpurig.model.actions import CreateVenv, InstallConda, InstallWheels
from gpurig.model.errors import InputError
from gpurig.model.findings import Finding
from gpurig.model.machine import Machine
from gpurig.model.plan import Plan, Step
from gpurig.model.request import Request
from gpurig.model.specifiers import admits, split
from gpurig.planning.environment import platform_of

_CONFLICT = "it does not go with the new Python or the versions around it"


class Difference(Struct, frozen=True):
    name: str
    was: str
    now: str | None  # None: left out
    why: str


class ClonePlanner(Planner):
    def __init__(self, packages: Packages, options: Request, machine: Machine, **settings: Any) -> None:
        super().__init__(packages.request(options), machine, **settings, anew=True, installing=True)
        self.packages = packages
        self.differences: list[Difference] = []
        self._versions: dict[str, str] = {}
        self._why: dict[str, str] = {}
        if self.environment.kind:
            raise InputError(f"{self.environment.path} exists already.", "Name a new folder with --env.")
        if self.environment.path.resolve().is_relative_to(packages.source.path.resolve()):
            raise InputError(f"{self.environment.path} is inside the source.", "Name a folder outside it.")

    def plan(self) -> Plan:
        if self.question.wishes.frameworks:
            return super().plan()
        platform, path, further = (
            platform_of(self.question, self.choice),
            self.environment.path,
            self.question.wishes.further,
        )
        install = InstallWheels(
            platform=platform, further=further, optional=("pip",), find_links=self.question.request.find_links
        )
        steps = (
            Step(
                purpose="python",
                summary=f"Create {path.name} with Python {platform.python}",
                action=CreateVenv(python=platform.python),
            ),
            Step(purpose="install", summary=f"Install {len(further)} packages", action=install),
        )
        return Plan(route="wheel", device="cpu", python=platform.python, environment=str(path), steps=steps)

    def completed(self, plan: Plan) -> Plan:
        self._versions, self._why = {}, {}
        plan = self._with_pip(plan if self.packages.source.conda is None else self._with_conda(plan))
        self._versions |= {package.name: f"{package.version}+{package.variant}" for package in plan.packages}
        self.differences = list(self._differences(plan))
        lines = tuple(
            f"{d.name} {d.was.removeprefix('==') or '(any)'} -> {d.now or 'left out'}: {d.why}"
            for d in self.differences
        )
        note = Finding("differences", "note", f"Differences from {self.packages.source.path}: {len(lines)}.", lines)
        return replace(plan, findings=(*plan.findings, note))

    def _with_conda(self, plan: Plan) -> Plan:
        platform = platform_of(self.question, self.choice)
        at, own = next(
            (n, s.action) for n, s in enumerate(plan.steps) if isinstance(s.action, CreateVenv | InstallConda)
        )
        base = (
            own
            if isinstance(own, InstallConda)
            else InstallConda(platform=platform, specs=(f"python {platform.python}.*", "pip"))
        )
        # conda's compiled packages must be solved against the NumPy that the framework will end up with.
        numpy = [pin for pin in plan.constraints if split(pin)[0] == "numpy"]
        numpy += [f"numpy{c.offer.pins['numpy']}" for c in self.choice.chosen if "numpy" in c.offer.pins]
        base = replace(base, constraints=(*base.constraints, *numpy))
        action, self._why = conda_side.solved(base, self.packages.conda, self.packages.on_channel, self.sources)
        name = self.environment.path.name
        self._versions = {file.name: file.version for file in action.locked or ()}
        summary = f"Create {name} with Python {platform.python} and {len(self._versions)} conda packages"
        step = Step(purpose="install", summary=summary, action=action)
        return replace(plan, steps=(*plan.steps[:at], step, *plan.steps[at + 1 :]))

    def _with_pip(self, plan: Plan) -> Plan:
        found = [(n, step.action) for n, step in enumerate(plan.steps) if isinstance(step.action, InstallWheels)]
        if not found or plan.builds:
            return plan
        at, action = found[-1]
        allowed, forbidden = {}, []
        for name, pin in self.packages.pip.items():
            if pin and (
                why := pip_side.obstacle(
                    self.packages.on_index[name], pin, action.platform.python, self.question.machine
                )
            ):
                self._why[name] = why
                forbidden += [f"{name}!={pin[2:]}"] if re.fullmatch(r"==[\w.]+", pin) else []
            elif pin:
                allowed[name] = pin
        action = replace(action, constraints=(*action.constraints, *forbidden), prefer=dict(self._versions))
        action, locked = pip_side.with_most_pins(
            action, allowed, lambda tried: wheels.lock(tried, self.environment, self.sources)
        )
        self._versions |= {file.name: file.version for file in locked}
        return plan.with_action(at, action)

    def _differences(self, plan: Plan) -> Iterator[Difference]:
        packages, versions = self.packages, self._versions
        if packages.source.python not in (None, plan.python):
            yield Difference("python", packages.source.python or "", plan.python, "as asked")
        for name, pin in packages.afresh.items():
            now = versions.get(framework_of(name) or name)
            if pin != f"=={now}":
                yield Difference(name, pin, now, "it is chosen afresh" if now else "the new build brings what it needs")
        for name, pin in packages.conda.items():
            if name not in versions or not conda.admits(pin or "*", versions[name]):
                yield Difference(name, pin, versions.get(name), self._why.get(name, _CONFLICT))
        for name, pin in packages.pip.items():
            if name in versions and not admits(pin, versions[name]):
                yield Difference(name, pin, versions[name], self._why.get(name, _CONFLICT))
        yield from (
            Difference(name, pin, None, "the index does not have it") for name, pin in packages.unlisted.items()
        )
