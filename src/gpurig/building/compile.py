"""Take a build from its source to a checked wheel in the cache."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gpurig.binary.wheel import read_wheel
from gpurig.building.builders import load_builder
from gpurig.building.builders.common import make_venv
from gpurig.building.folders import list_conda_versions, locked, remove
from gpurig.building.resources import check_resources, probe_build_host
from gpurig.building.session import Session, find_provider
from gpurig.building.sources import copy_source, fetch_source, fingerprint, read_commit, unzip
from gpurig.building.toolchain import Toolchain, Trial, fetch_toolchain
from gpurig.building.wheel import find_dist_info, make_portable, pack_wheel, set_header
from gpurig.building.workspace import Usage, Workspace, outlive_terminal
from gpurig.catalog.packages import framework_of
from gpurig.catalog.platforms import flags_of_level, levels
from gpurig.core.actions import Compile, PrepareBuilds
from gpurig.core.build import Build, Source, jobs_for
from gpurig.core.errors import BusyError, NetworkError, StepError, VerificationError
from gpurig.core.findings import Finding, errors
from gpurig.core.machine import Machine
from gpurig.core.needs import Needs, device_of
from gpurig.core.sources import Sources
from gpurig.core.wording import Say, listed
from gpurig.fit.rules import fit
from gpurig.host.environment import Environment
from gpurig.host.folders import build_folder, built_wheel, cache_folder
from gpurig.host.ledger import find_unrecorded_file, recording

RECORD = "gpurig-build.json"
_CCACHE_ENTRIES = ("[0-9a-f]", "tmp", "lock", "CACHEDIR.TAG")
_TRIAL_PROGRAM = "#include <string>\nstd::string trial() { return std::to_string(1); }\n"


class _BuildRecord(Struct, frozen=True, kw_only=True):
    """How a wheel was made. It is stored in the wheel's dist-info, and next to the wheel in the cache."""

    schema: int = 1
    gpurig: str
    time: str
    build: Build
    commit: str | None
    used: dict[str, str]  # the tools that the plan could not settle
    packages: dict[str, str]  # the toolchain's, from conda-forge
    findings: tuple[Finding, ...]
    usage: Usage = Usage()  # of the commands that ran to their end, over all runs
    cpu_flags: tuple[str, ...] | None = None  # those that its code needs, for `check`. None: unknown


def unfinished(builds: Sequence[Build]) -> list[Build]:
    return [build for build in builds if built_wheel(build.key) is None]


def is_begun(build: Build) -> bool:
    """Whether the build is finished, or has its own Python with all that it compiles against."""
    return bool(built_wheel(build.key)) or Workspace(build.key, build.title, print).has_finished("venv")


def prepare(action: PrepareBuilds, sources: Sources, say: Say) -> list[Finding]:
    """Check the resources, fetch the sources and try the tools of all builds, the cheapest first. Returns warnings."""
    builds, say = unfinished(action.builds), outlive_terminal(say)
    if build_folder() != cache_folder():
        say(f"Compiling in {build_folder()}, since build tools cannot use the path {cache_folder()}")
    started = {build.key for build in builds if Workspace(build.key, build.title, say).is_started}
    warnings = list(check_resources(builds, action.machine, probe_build_host(), started))
    for warning in warnings:
        say(f"{warning.summary} {warning.fix}")
    trees = [_fetch_tree(build, sources, say) for build in builds]
    for build, tree in zip(builds, trees, strict=True):
        provider = find_provider(build)
        if action.rocm_follows and provider and provider.is_system_toolkit:  # a later step installs the toolkit
            _fetch_tools(build, action.machine, sources, say)
            continue
        with _open_session(build, action.machine, None, sources, say) as session:
            _check_source_and_tools(session, tree)
    return warnings


def compile_wheel(action: Compile, environment: Environment, sources: Sources, say: Say) -> list[Finding]:
    """Compile the wheel, and leave it where `built_wheel` finds it. Returns warnings."""
    build, say = action.build, outlive_terminal(say)
    with _open_session(build, action.machine, action.jobs, sources, say) as session:
        workspace = session.workspace
        verb, uncounted = "Starting", ""
        if workspace.is_started:
            verb, uncounted = "Resuming", ", not counting any run that was stopped"
        workspace.note(f"{verb} {build.title}. The log is {workspace.log}")
        tree = _fetch_tree(build, sources, say)
        _check_source_and_tools(session, tree)
        if not workspace.is_started:
            _copy_to_workspace(session, tree)
        workspace.run_once("venv", lambda: make_venv(session, action, environment))
        workspace.run_once("wheel", lambda: _run_builder(session))
        workspace.note(f"Compiled {build.title}: {workspace.usage.describe()}{uncounted}")
        say(f"Checking the wheel of {build.title}")
        wheel = _finish_wheel(session)
        session.findings += _check_wheel(wheel, action)
        _move_to_cache(wheel, session)
    return list(dict.fromkeys(session.findings))


@contextmanager
def _open_session(build: Build, target: Machine, jobs: int | None, sources: Sources, say: Say) -> Iterator[Session]:
    """Lock the build's folder, record what is written there, and remove it once the wheel is made."""
    workspace, host = Workspace(build.key, build.title, say), probe_build_host()
    jobs = jobs or jobs_for(build.estimate, host.cpu.cores, host.memory_bytes)
    busy = BusyError(f"Another run is compiling {build.title}.", f"Wait for it to end. Its log is {workspace.log}.")
    with locked(workspace.path, busy=busy):
        with workspace.recording(), recording(build_folder() / "ccache", _CCACHE_ENTRIES):
            if provider := find_provider(build):
                provider.check_installed(build)  # before any download
            yield Session(build, workspace, _fetch_tools(build, target, sources, say), sources, jobs)
        if built_wheel(build.key) is None:
            return
        if unrecorded := find_unrecorded_file(workspace.path):
            say(f"Keeping {workspace.path}, since gpurig has no record of {unrecorded}")
        else:
            remove(workspace.path)


def _fetch_tools(build: Build, target: Machine, sources: Sources, say: Say) -> Toolchain:
    pins = []
    if provider := find_provider(build):
        pins = provider.list_conda_pins(build)
    return fetch_toolchain(build, target, pins, sources, say)


def _require_source(build: Build) -> Source:
    if build.source is None:
        summary = f"The source of {build.name} is unknown, since no index answered."
        raise NetworkError(summary, "Plan again, or pass --source.")
    return build.source


def _fetch_tree(build: Build, sources: Sources, say: Say) -> Path:
    """The source tree. A build that has started needs only its own copy."""
    workspace = Workspace(build.key, build.title, say)
    if workspace.is_started:
        return workspace.source
    return fetch_source(_require_source(build), sources, say, submodules=build.recipe.submodules)


def _check_source_and_tools(session: Session, tree: Path) -> None:
    load_builder(session.build).prepare(session, tree / _require_source(session.build).subdirectory)
    session.workspace.run_once("trial", lambda: _compile_trials(session))


def _compile_trials(session: Session) -> None:
    folder = session.workspace.path / "trial"
    folder.mkdir(exist_ok=True)
    host = Trial("trial.cpp", _TRIAL_PROGRAM, [session.tools.cxx, f"-march={session.build.march}", "-shared", "-fPIC"])
    for trial in filter(None, (host, session.toolkit.trial)):
        (folder / trial.filename).write_text(trial.text, encoding="utf-8")
        command = [*trial.command, trial.filename, "-o", "trial.out"]
        session.workspace.run("Trying the compiler for", command, folder, session.environment())


def _copy_to_workspace(session: Session, tree: Path) -> None:
    source, copy = _require_source(session.build), session.workspace.path / "copying"
    if source.kind == "folder" and fingerprint(tree) != source.digest:
        raise BusyError(f"{tree} has changed since the plan was made.", "Run the command again.")
    session.workspace.clear(copy)
    copy_source(source, tree, copy)
    for pattern in session.build.recipe.remove:
        for path in copy.glob(pattern):
            path.unlink()
    copy.rename(session.workspace.source)


def _run_builder(session: Session) -> None:
    session.workspace.clear(session.workspace.dist)
    session.workspace.dist.mkdir()
    load_builder(session.build).build(session)


def _finish_wheel(session: Session) -> Path:
    """Repack the builder's wheel: portable, with a build tag and the record. The record is also put next to it."""
    build, workspace = session.build, session.workspace
    wheels = list(workspace.dist.glob("*.whl"))
    if len(wheels) != 1:
        summary = f"The build of {build.title} made {len(wheels)} wheels instead of one."
        raise StepError(summary, f"The log is {workspace.log}.", cause="build-failed")
    tree, result = workspace.path / "unpacked", workspace.path / "result"
    workspace.clear(tree)
    workspace.clear(result)
    result.mkdir()
    unzip(wheels[0], tree)
    name, release, *_, python, abi, platform = wheels[0].name.split("-")
    info = find_dist_info(tree)
    make_portable(tree, name, session)
    # The build tag tells installers that two builds of one release are not the same file.
    build_tag = "0" + build.key.rpartition("-")[2]
    set_header(info / "WHEEL", f"Build: {build_tag}", r"Build:.*")
    if build.torch:
        set_header(info / "METADATA", f"Requires-Dist: torch=={build.torch}", r"Requires-Dist: torch(?![\w-])[^;]*")
    record = msgspec.json.format(msgspec.json.encode(_make_record(session)))
    for folder in (info, result):
        (folder / RECORD).write_bytes(record)
    wheel = result / "-".join((name, release, build_tag, python, abi, platform))
    pack_wheel(tree, wheel)
    return wheel


def list_cpu_flags(build: Build) -> tuple[str, ...] | None:
    """Unknown where the user's flags may have replaced -march, or a package that is no framework may add AVX itself."""
    level = next((each.level for each in levels() if each.march == build.march), None)
    own_flags = any("FLAGS" in name for name in build.variables)
    if level is None or own_flags or build.flags:
        return None
    flags = flags_of_level(level)
    return flags if "avx" in flags or framework_of(build.name) else None


def _make_record(session: Session) -> _BuildRecord:
    return _BuildRecord(
        gpurig=version("gpurig"),
        time=datetime.now(UTC).isoformat(timespec="seconds"),
        build=session.build,
        cpu_flags=list_cpu_flags(session.build),
        commit=read_commit(session.workspace.source),
        used=session.used,
        packages=list_conda_versions(session.tools.prefix),
        findings=tuple(dict.fromkeys(session.findings)),
        usage=session.workspace.usage,
    )


def _check_wheel(wheel: Path, action: Compile) -> list[Finding]:
    """The warnings about the real file. Raises VerificationError if it would not run on the target."""
    build = action.build
    with wheel.open("rb") as file:
        needs = read_wheel(file, wheel.name).needs
    gpus = action.machine.gpus
    if not (needs.sm or needs.ptx or needs.gfx):
        gpus = ()
    verdict = fit(needs, action.machine, python=build.python, gpus=gpus, runs_as=action.runs_as)
    findings = [*verdict.findings, *_judge_targets(needs, build)]
    findings = [replace(each, summary=f"{build.title}: {each.summary}") for each in findings]
    for failure in errors(findings):
        fix = f"The wheel was not added to the cache. It is {wheel}."
        raise VerificationError(failure.summary, fix, cause=failure.cause, evidence=failure.evidence)
    return [each for each in findings if each.severity == "warning"]


def _judge_targets(needs: Needs, build: Build) -> Iterator[Finding]:
    compiled = {f"sm_{sm.rstrip('af')}" for sm in needs.sm} | {target.partition(":")[0] for target in needs.gfx}
    if build.targets and not compiled and not needs.ptx:
        finding = Finding("cpu-only-build", "warning", "No GPU code was found in it.")
        if not build.torch and needs.device != device_of(build.variant):  # an extension need not have any
            finding = replace(finding, severity="error")
        yield finding
    if others := sorted(compiled - set(build.targets)):
        yield Finding("extra-targets", "warning", f"Its build files chose targets of their own: {listed(others)}.")


def _move_to_cache(wheel: Path, session: Session) -> None:
    log = session.workspace.log
    shutil.copy(log, wheel.parent)
    final = cache_folder() / "wheels" / session.build.key
    final.mkdir(parents=True, exist_ok=True)
    with recording(final):
        # The wheel comes last, since it says that the build is done. The cache may be on another disk.
        for name in (log.name, RECORD, wheel.name):
            draft = Path(shutil.move(wheel.parent / name, final / f".{name}.part"))
            draft.replace(final / name)
