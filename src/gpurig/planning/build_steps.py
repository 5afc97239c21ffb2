"""The steps that compile, and what the user should know before they start."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from gpurig.catalog.recipes import Subject, parts_of
from gpurig.model.actions import InstallWheels, Platform
from gpurig.model.build import Build
from gpurig.model.build_actions import Compile, PrepareBuilds
from gpurig.model.build_effort import duration, jobs_for
from gpurig.model.choice import Candidate, Choice
from gpurig.model.errors import InputError
from gpurig.model.findings import Finding
from gpurig.model.machine import Machine
from gpurig.model.plan import Step
from gpurig.model.wording import listed, size
from gpurig.planning.builds import builds_of, runs_as
from gpurig.resolve.question import Question
from gpurig.resolve.rank import is_installed

_UNPROVEN = {
    "never": "has never been run. It follows the upstream build files, and may need mending",
    "partial": "has been run only in part, never to a finished wheel",
    "built": "has been built to the end, though no GPU has run the result",
}


def compile_steps(question: Question, choice: Choice, platform: Platform) -> list[Step]:
    steps = []
    for candidate in choice.chosen:
        in_environment = candidate.offer.route == "conda" or _is_in_place(question, candidate)
        for build in builds_of(question, choice, candidate):
            action = Compile(
                build=build,
                machine=_to_serve(question, choice),
                runs_as=runs_as(choice, candidate),
                torch=_prebuilt(candidate, platform, question) if build.torch and not in_environment else None,
                torch_in_environment=bool(build.torch) and in_environment,
                jobs=question.request.build.jobs,
            )
            steps.append(Step(purpose="build", summary=_summary(build, question), action=action))
    return steps


def builds_in(steps: Sequence[Step]) -> tuple[Build, ...]:
    return tuple(step.action.build for step in steps if isinstance(step.action, Compile))


def prepare_step(question: Question, choice: Choice, builds: tuple[Build, ...]) -> Iterator[Step]:
    _parts_must_exist(question, choice, builds)
    if builds:
        rocm_follows = any(candidate.rocm for candidate in choice.chosen)
        action = PrepareBuilds(builds=builds, machine=_to_serve(question, choice), rocm_follows=rocm_follows)
        summary = "Check the disk and memory, and fetch the sources and build tools"
        yield Step(purpose="build", summary=summary, action=action)


def build_remarks(builds: Sequence[Build]) -> Iterator[Finding]:
    for build in builds:
        summary = f"The recipe for {build.title} ({build.variant}) {_UNPROVEN[build.proof]}."
        yield Finding(f"recipe-{build.proof}", "note" if build.proof == "built" else "warning", summary)
        if build.source is None:
            yield Finding(
                "assumption", "note", f"Which release of {build.name} is compiled is unknown: no index answered."
            )


def _is_in_place(question: Question, candidate: Candidate) -> bool:
    offer = candidate.offer
    return offer.in_place or (offer.route == "wheel" and is_installed(candidate, question.target))


def _prebuilt(candidate: Candidate, platform: Platform, question: Question) -> InstallWheels | None:
    """The same torch as the environment will get, for the machine that compiles."""
    offer = candidate.offer
    if offer.route == "source":
        return None
    return InstallWheels(
        platform=Platform(python=platform.python, arch=platform.arch),
        builds=() if offer.vendor_index else offer.requirements,
        vendor_index=offer.vendor_index,
        vendor_builds=offer.requirements if offer.vendor_index else (),
        find_links=question.request.find_links,
    )


def _to_serve(question: Question, choice: Choice) -> Machine:
    machine, driver = question.machine, choice.driver
    nvidia = driver.loaded if driver and driver.vendor == "nvidia" else machine.nvidia
    return Machine(os=machine.os, cpu=replace(machine.cpu, cores=None), gpus=choice.gpus, nvidia=nvidia)


def _summary(build: Build, question: Question) -> str:
    host, estimate = question.build_host or question.machine, build.estimate
    jobs = question.request.build.jobs or jobs_for(estimate, host.cpu.cores, host.memory_bytes)
    time = duration(estimate.core_hours * 3600 / min(jobs, host.cpu.cores or jobs))
    room = f"{size(estimate.disk_bytes)} of disk and {size(estimate.job_bytes * jobs)} of memory"
    what = f"{build.title} for {listed(build.targets or (build.march or 'the CPU',))}"
    return f"Compile {what}: roughly {time} with {jobs} job{'s' * (jobs > 1)}, {room}"


def _parts_must_exist(question: Question, choice: Choice, builds: Sequence[Build]) -> None:
    subjects = (Subject(name=b.name, version=b.version, device=choice.device, torch=b.torch or "") for b in builds)
    known = {part for subject in subjects for part in parts_of(subject)}
    if unknown := [part for part in question.request.build.parts if part not in known]:
        what = listed(build.title for build in builds) or "this plan, which compiles nothing"
        fix = f"The optional parts are {listed(sorted(known))}." if known else "Leave out --with."
        raise InputError(f"There is no optional part {listed(unknown)} in {what}.", fix)
