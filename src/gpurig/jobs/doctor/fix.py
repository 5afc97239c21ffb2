"""Turn the doctor's repairs into ordinary plans, and carry them out."""

from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from gpurig.catalog.projects import framework_of
from gpurig.diagnose.doctor.problem import Repair
from gpurig.jobs.dialogue import Dialogue
from gpurig.jobs.doctor.advice import system_steps
from gpurig.jobs.doctor.examine import Examination
from gpurig.jobs.doctor.mender import Keeper, Mender, Rechooser
from gpurig.jobs.install import install
from gpurig.model.plan import Installation, Plan
from gpurig.model.request import Request
from gpurig.model.versions import short


class Means(Struct, frozen=True, kw_only=True):
    """What a fix may use."""

    dialogue: Dialogue
    command: str  # as the journal names the run
    no_system: bool = False
    mirrors: Sequence[str] = ()
    offline: bool = False


def fix(examination: Examination, means: Means) -> Iterator[Installation]:
    """The system's steps may pause for a reboot. What needs no GPU goes before them; a new build is verified after."""
    repair, timeout = examination.repair, examination.subject.timeout
    in_environment = examination.patient.environment and replace(repair, system=(), kernel="")
    if in_environment and not repair.changes_the_build:
        yield install(_mender(examination, repair, means), means.dialogue, means.command, timeout)
    if repair.system and not means.no_system and examination.patient.files:
        yield _fix_system(examination, repair, means)
    if in_environment and repair.changes_the_build:
        yield install(_mender(examination, repair, means), means.dialogue, means.command, timeout)


def _fix_system(examination: Examination, repair: Repair, means: Means) -> Installation:
    from gpurig.jobs.system import apply_plan
    from gpurig.model.needs import DEVICE_OF
    from gpurig.net.settings import load_sources

    patient, subject = examination.patient, examination.subject
    steps = system_steps(patient.machine, repair, subject.root)
    plan = Plan(route="system", device=DEVICE_OF.get(patient.vendor or "", "cpu"), steps=steps)
    sources = load_sources(means.mirrors, means.offline)
    return apply_plan(
        plan,
        patient.machine,
        means.dialogue,
        means.command,
        root=subject.root,
        foreign=subject.foreign,
        sources=sources,
    )


def _mender(examination: Examination, repair: Repair, means: Means) -> Mender:
    """A build that has to go is replaced within its release if that is possible without root or a compile."""
    patient, subject = examination.patient, examination.subject
    assert patient.environment

    def made(kind: type[Mender], request: Request, repair: Repair = repair) -> Mender:
        assert patient.environment
        mender = kind(
            replace(request, no_system=means.no_system),
            patient.machine,
            foreign=subject.foreign,
            env=patient.environment.path,
            root=subject.root,
            mirrors=means.mirrors,
            offline=means.offline,
            installing=True,
            say=means.dialogue.say,
        )
        mender.patient, mender.repair = patient, repair
        return mender

    record = patient.environment.record()
    along = tuple(name for name in repair.reinstall if not framework_of(name))
    if repair.restore and record:
        specs = tuple(f"{package.name}=={package.version}" for package in record.packages)
        restorer = made(Rechooser, Request(specs=specs + along, device=record.device), replace(repair, replace=()))
        if not repair.replace or restorer.plan().route != "none":
            return restorer
    frameworks = tuple(dict.fromkeys(repair.replace + repair.complete))
    if not frameworks:
        return made(Keeper, Request(specs=tuple(patient.builds) or ("torch",)))
    releases = {framework_of(name): short(found.version, 3) for name, found in patient.installed.items()}
    device = record.device if record else None
    same = made(
        Rechooser, Request(specs=(*(f"{name}=={releases[name]}.*" for name in frameworks), *along), device=device)
    )
    plan = same.plan()
    if plan.route not in ("none", "source") and plan.driver is None:
        return same
    return made(Rechooser, Request(specs=frameworks + along, device=device, upgrade=True))
