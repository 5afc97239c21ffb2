"""Plans that mend an environment. They are planners, so `install` shows, confirms and journals them."""

from collections.abc import Iterator

from msgspec.structs import replace

from gpurig.catalog.projects import framework_of, projects
from gpurig.diagnose.doctor.patient import Patient
from gpurig.diagnose.doctor.problem import Repair
from gpurig.diagnose.doctor.requirements import declared_pins, undeclared_pins
from gpurig.installers import wheels
from gpurig.jobs.planner import Planner
from gpurig.model.actions import Configure, InstallWheels
from gpurig.model.errors import NothingFitsError
from gpurig.model.findings import Finding
from gpurig.model.offer import Offer
from gpurig.model.plan import Plan, Step
from gpurig.model.specifiers import split
from gpurig.model.variants import device_of, local_variant
from gpurig.model.versions import short
from gpurig.model.wording import listed
from gpurig.planning.environment import platform_of
from gpurig.resolve.offers import wheel_offers
from gpurig.resolve.rank import is_installed


class Mender(Planner):
    patient: Patient
    repair: Repair


class Rechooser(Mender):
    """`install`'s own choice, without the build that failed, and with the other repairs along."""

    def plan(self) -> Plan:
        plan = super().plan()
        failed = [
            candidate.offer
            for candidate in self.choice.chosen
            if candidate.offer.package.name in self.repair.replace
            and is_installed(candidate, self.question.target)
            and not (candidate.replaces or self._is_damaged(candidate.offer))
        ]
        for offer in failed:
            self.rule_out(offer.key, Finding("computation-failed", "error", f"{offer.title} does not work here."))
        plan = super().plan() if failed else plan
        for number, step in enumerate(plan.steps):
            if isinstance(step.action, InstallWheels):
                plan = plan.with_action(number, replace(step.action, reinstall=self.repair.reinstall))
        return plan

    def _is_damaged(self, offer: Offer) -> bool:
        return offer.package.name in map(framework_of, self.repair.reinstall)


class Keeper(Mender):
    """Leaves the framework as it is, whoever built it and whatever this machine would be given afresh."""

    def plan(self) -> Plan:
        record, steps = self.question.target.record, list(self._wheels())
        if self.repair.configure and record:
            summary = "Write the start-up hook again"
            steps.append(Step(purpose="configure", summary=summary, action=Configure(record=record)))
        return Plan(
            route="wheel",
            device=record.device
            if record
            else next((n.device for n in self.patient.builds.values() if n.device), "cpu"),
            python=self.question.python,
            environment=self.question.target.path,
            steps=tuple(steps),
        )

    def _wheels(self) -> Iterator[Step]:
        repair, installed = self.repair, self.patient.installed
        if not (repair.companions or repair.pins or repair.reinstall):
            return
        kept = [name for name in installed if framework_of(name)]
        offer = self._installed_torch() if repair.companions else None
        companions = [self._companion(offer, name) for name in repair.companions]
        index = offer.vendor_index if offer else None
        action = InstallWheels(
            platform=platform_of(self.question, self.choice),
            builds=() if index else tuple(companions),
            vendor_index=index,
            vendor_builds=tuple(companions) if index else (),
            further=(*repair.pins, *repair.reinstall),
            constraints=tuple(pin for name in kept for pin in self._pins_of(name) if split(pin)[1]),
            provided=tuple(kept),
            reinstall=(*repair.reinstall, *repair.companions),
        )
        action = replace(action, locked=wheels.lock(action, self.environment, self.sources))
        new = wheels.changes(action.locked or (), self.environment, action)
        summary = f"Install {listed(f'{file.name} {file.version}' for file in new)}"
        yield Step(purpose="install", summary=summary, action=action)

    def _pins_of(self, name: str) -> list[str]:
        version = self.patient.installed[name].version
        pins = (*declared_pins(self.patient, name), *undeclared_pins(framework_of(name) or "", version))
        return [pin for pin in pins if split(pin)[0] not in self.patient.installed or self._may_move(split(pin)[0])]

    def _may_move(self, name: str) -> bool:
        return not self.patient.installed[name].is_from_conda

    def _installed_torch(self) -> Offer | None:
        found, needs = self.patient.installed["torch"], self.patient.builds["torch"]
        release, variant = short(found.version, 3), local_variant(found.version)
        if found.is_from_conda or found.version.partition("+")[0] != release or ("+" in found.version and not variant):
            return None
        gfx = tuple(dict.fromkeys(gpu.arch for gpu in self.patient.machine.compute_gpus("amd") if gpu.arch))
        device = device_of(variant) if variant else needs.device or "cpu"
        for offer in wheel_offers("torch", device, self.question.arch, gfx):
            package = offer.package
            if package.version == release and (package.variant == variant if variant else package.index == "pypi"):
                return offer
        return None

    def _companion(self, offer: Offer | None, name: str) -> str:
        if offer and (paired := offer.companions.get(name)):
            return paired[0].requirement
        names = [each for each in projects().framework["torch"].companions if each in self.patient.installed]
        raise NothingFitsError(
            f"No published {name} is known to go with torch {self.patient.installed['torch'].version}.",
            f"Get it where that torch came from, or replace both: `gpurig install torch {' '.join(names)}`.",
            cause="companion-mismatch",
        )
