"""Let the other requirements narrow the choice of the stack, even where they are all that was named.

uv resolves them against stand-in wheels, one per framework release that may be chosen. That takes none of the
frameworks' own metadata, and works where those come from another index. The GPU-bound packages that turn up join the
stack, the choice is made again, and so on until uv and the choice agree.
"""

import os
import re
import tempfile
import tomllib
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from packaging.version import Version

from gpurig.catalog.builds import pairings
from gpurig.catalog.packages import (
    all_packages,
    framework_of,
    frameworks,
    is_member,
    package_info,
    parent_of,
    projects,
    rivals_of,
)
from gpurig.catalog.releases import releases_for
from gpurig.check import index as check_index
from gpurig.core.actions import Locked, PythonPlatform
from gpurig.core.choice import Choice, Offer, VendorIndex
from gpurig.core.errors import GpurigError, InputError, NetworkError, NothingFitsError, StepError
from gpurig.core.findings import UNKNOWN_BUILD, Finding
from gpurig.core.machine import Platform
from gpurig.core.platforms import describe_platform, suits_filename
from gpurig.core.sources import Sources, redact
from gpurig.core.versions import admits, number, short, split
from gpurig.core.wording import listed
from gpurig.environments import vendor_index
from gpurig.environments.pylock import Resolution, resolve, select_keepable, write_placeholder
from gpurig.environments.uv import ConflictError, MissingPackageError
from gpurig.host.environment import Environment
from gpurig.host.folders import cache_folder
from gpurig.net import http
from gpurig.planning.environment import platform_of
from gpurig.planning.stack import list_pins
from gpurig.prepare import listings, nearest, stack
from gpurig.prepare.channel import choose_with_channel
from gpurig.prepare.misfits import fit_wheels, suit_named_wheel
from gpurig.resolve.choose import select_gpus
from gpurig.resolve.requirements import Inputs, with_pulled_in

# Each round adds a framework or members, holds one back, or excludes releases that do not run.
_MOST_ROUNDS = 14


class Narrowed(NamedTuple):
    inputs: Inputs
    notes: tuple[Finding, ...] = ()


class _Members(Struct):
    """How the chosen members enter a resolution."""

    lines: list[str] = []
    constraints: list[str] = []
    excluded: list[str] = []
    declared: dict[str, Sequence[str]] = {}
    stand_ins: list[tuple[str, str, tuple[str, ...]]] = []  # a name, a version and its requirements


def find_stack(inputs: Inputs, sources: Sources, *, must_know: bool) -> Inputs:
    """The inputs with every GPU-bound package of the request, and with what was learned of them as notes."""
    left_out: list[Finding] = []
    if not (must_know or sources.offline):
        sources, left_out = _leave_out_silent_indexes(inputs, sources)
    found = stack.add_requested_members(inputs, sources, must_know=must_know)
    inputs, notes = nearest.offer_nearest_members(inputs, found, sources)
    if inputs.uncatalogued or (inputs.requirements.other_requirements and not sources.offline):
        inputs, later = _narrow_choice(_Narrower(inputs, sources, may_build=must_know, lacks_indexes=bool(left_out)))
        notes += later
    if not inputs.requirements.frameworks and not (inputs.misfit or notes):
        _refuse_unknown_builds(inputs)
    notes += (*left_out, *stack.report_unknown_builds(inputs))
    request = inputs.request
    return replace(inputs, request=replace(request, notes=tuple(dict.fromkeys((*request.notes, *notes)))))


def _refuse_unknown_builds(inputs: Inputs) -> None:
    """Raise for a GPU-bound package that was named, and of which neither the catalog nor the index has a build."""
    for line in inputs.requirements.other_requirements:
        if is_member(split(line)[0]):
            summary = f"gpurig knows no GPU build of {redact(line)} for {describe_platform(inputs.platform)}."
            fix = "Name a wheel of it, or a distribution that has one here. gpurig then reads what that needs."
            raise NothingFitsError(summary, fix, cause=UNKNOWN_BUILD)


def _leave_out_silent_indexes(inputs: Inputs, sources: Sources) -> tuple[Sources, list[Finding]]:
    """A plan does without the further indexes of a project's files that cannot be reached."""
    request, silent, notes = inputs.request, set(), []
    for url in (*request.indexes, *request.find_links):
        try:
            if not http.local_path(url):
                vendor_index.check_index_answers(VendorIndex(url, flat=True), "", sources)
        except vendor_index.IndexDownError as error:
            if not error.status:
                silent.add(url)
                notes.append(Finding("assumption", "note", f"{error} This plan assumes that it adds nothing."))
    sources = replace(
        sources,
        extra_indexes=tuple(url for url in sources.extra_indexes if url not in silent),
        find_links=tuple(url for url in sources.find_links if url not in silent),
    )
    return sources, notes


def _narrow_choice(narrower: "_Narrower") -> Narrowed:
    """The inputs with the whole stack, and with what the other requirements demand of it, as their index tells."""
    try:
        for _ in range(_MOST_ROUNDS):
            if narrower.run_round():
                break
        else:
            summary = f"Whether {narrower.holder} can run with this build is unknown: the versions did not settle."
            fix = "Pin the framework, so that fewer releases have to be tried."
            narrower.notes.append(Finding("assumption", "warning", summary, fix=fix))
    except (NetworkError, NothingFitsError) as error:
        if narrower.may_build or not narrower.can_wait_for_install(error):
            raise
        summary = (
            f"Whether {narrower.holder} can run here, and with which framework, is unknown until `install` reads it."
        )
        narrower.notes.append(Finding("assumption", "note", f"{summary} {error}"))
    if narrower.unread:
        names = listed(_name_of(line) or redact(line.removeprefix("-e ")) for line in narrower.unread)
        summary = f"The requirements of {names} are unknown until `install` reads them."
        if not narrower.inputs.requirements.frameworks:
            fix = "Use `install` in place of `plan`: it asks before it changes anything. Or name the framework too."
            raise InputError(f"{summary} A plan runs no build script.", fix)
        narrower.notes.append(Finding("assumption", "note", summary))
        narrower.inputs = stack.add_unread(narrower.inputs, narrower.unread)
    return Narrowed(narrower.inputs, tuple(narrower.notes))


class _Narrower:
    """A plan runs no package's build script, so without `may_build` only wheels and static metadata are looked at."""

    def __init__(self, inputs: Inputs, sources: Sources, *, may_build: bool, lacks_indexes: bool) -> None:
        self.inputs, self.sources, self.may_build, self.lacks_indexes = inputs, sources, may_build, lacks_indexes
        self.unread: list[str] = []  # the lines that a plan has to do without
        if not may_build:  # uv would run a folder's build script all the same
            self.unread = [line for line in inputs.requirements.other_requirements if _needs_build_script(line)]
        names = [split(text)[0] or text for text in inputs.uncatalogued or inputs.requirements.other_requirements]
        self.holder = listed(names if len(names) <= 3 else [*names[:2], "the others"])
        self.notes: list[Finding] = []
        # An extension's build script imports its framework, so uv could never run it.
        self._declared: dict[str, Sequence[str]] = {
            name: (info.built_against or "",) for name, info in all_packages().items() if info.paired_by == "compiling"
        }
        self._answers: dict[bytes, tuple[Locked, ...]] = {}
        self._dropped: set[str] = set()

    def run_round(self) -> bool:
        """Choose, resolve, and take in what that shows. Returns whether there is no more to learn."""
        device, gpus = select_gpus(self.inputs)
        choice = Choice(device=device, gpus=gpus)
        if self.inputs.requirements.frameworks:
            choice, self.inputs, notes = choose_with_channel(self.inputs, lambda: self.sources)
            self.notes += notes
            if not choice.chosen:
                return True
        inputs = self.inputs
        try:
            files, python = self._resolve_for_choice(inputs, choice)
        except ConflictError:
            if not self._give_way(choice):
                raise
            return False

        narrower = self._follow_resolution(choice, files, python)
        if narrower == inputs:
            narrower = self._follow_measurements(replace(choice, python=python), files)
        self.inputs = narrower
        return narrower == inputs or narrower.misfit is not None

    def can_wait_for_install(self, error: NetworkError | NothingFitsError) -> bool:
        """Whether a plan is still of use when the other requirements could not be read."""
        if isinstance(error, NetworkError):
            return bool(self.inputs.requirements.frameworks) or self.sources.offline
        return isinstance(error, ConflictError) and (error.lacks_wheels or (self.lacks_indexes and bool(error.absent)))

    def _give_way(self, choice: Choice) -> bool:
        """Find out whether the members' builds are what does not resolve, and rule those out."""
        inputs = self.inputs
        if not inputs.stack.members:
            return False
        try:  # an older release that the catalog knows is better than one that it does not
            known = _with_constraints(inputs, _list_floors(inputs, choice))
            files, python = self._resolve_for_choice(known, choice, with_members=False)
        except ConflictError:
            files, python = self._resolve_for_choice(inputs, choice, with_members=False)
        self.inputs = stack.give_way(inputs, choice, choice.python or python, files)
        if self.inputs == inputs:
            self.inputs = _follow_pins(inputs, choice, _frameworks_among(files), python, self.holder)
        return self.inputs != inputs

    def _follow_resolution(self, choice: Choice, files: Sequence[Locked], python: str) -> Inputs:
        """First find the whole stack. Only then hold its parts to the releases that uv took."""
        inputs, needed = self.inputs, _frameworks_among(files)
        larger = stack.add_resolved_members(inputs, files, self.sources, self.may_build)
        if missing := needed.keys() - set(larger.requirements.order):
            requirements = with_pulled_in(larger.requirements, dict.fromkeys(sorted(missing), ""), self.holder)
            larger = stack.choose_leader(replace(larger, requirements=requirements))
        if larger != inputs:
            return larger
        if gone := self._list_unneeded(choice, files):
            self._dropped.update(gone)
            return stack.drop_members(inputs, gone)
        return _follow_pins(stack.follow_versions(inputs, choice, files), choice, needed, python, self.holder)

    def _list_unneeded(self, choice: Choice, files: Sequence[Locked]) -> list[str]:
        """The members that only another release of some package needed. One that comes back stays."""
        present, inputs = {package_info(file.name).name for file in files}, self.inputs
        absent = [offer.package.name for offer in choice.offers if offer.package.name not in present]
        wanted = [inputs.stack.members[name] for name in absent if name in inputs.stack.members]
        return [each.name for each in wanted if not each.is_asked and each.name not in self._dropped]

    def _follow_measurements(self, choice: Choice, files: Sequence[Locked]) -> Inputs:
        """Read the wheels. Releases that cannot run are excluded, and those with GPU code join the stack."""
        inputs = self.inputs

        def resolve_again(constraints: Sequence[str]) -> Sequence[Locked]:
            return self._resolve_for_choice(_with_constraints(inputs, constraints), choice)[0]

        fitted = fit_wheels(files, resolve_again, inputs, choice, self.sources, trusts_catalog=True)
        if fitted.misfit is None:
            self.notes += fitted.notes
            return stack.add_measured(_with_constraints(inputs, fitted.constraints), fitted.files, fitted.needs)
        if (moved := suit_named_wheel(fitted, inputs, choice)) != inputs:
            return moved
        name = package_info(fitted.misfit.package or "").name
        offer = next((offer for offer in choice.offers if offer.package.name == name), None)
        if offer is None or inputs.stack.members[name].is_measured:
            return replace(inputs, misfit=fitted.misfit)
        failed = stack.list_alternatives(offer, inputs, choice, choice.python or "")
        why = replace(fitted.misfit, package=name)
        return replace(inputs, ruled_out=inputs.ruled_out | {each.key: why for each in (offer, *failed)})

    def _resolve_for_choice(
        self, inputs: Inputs, choice: Choice, *, with_members: bool = True
    ) -> tuple[Sequence[Locked], str]:
        """The files of the other requirements, and the Python with which they resolve."""
        platform = platform_of(inputs, choice)
        failures: list[NothingFitsError] = []
        for python in _pythons_to_try(inputs, choice, platform.python):
            for allowed in _versions_to_try(choice, python):
                try:
                    members = (
                        _describe_members(inputs, choice, python) if with_members else _free_members(inputs, choice)
                    )
                    return self._resolve(inputs, members, allowed, replace(platform, python=python)), python
                except NothingFitsError as error:
                    failures.append(error)
        # No Python has wheels of them all, so `install` will compile some.
        wheelless = [error.wheelless for error in failures if isinstance(error, ConflictError) and error.wheelless]
        if wheelless and self._declare_archives(min(wheelless, key=len) - self._declared.keys(), compiled_too=True):
            return self._resolve_for_choice(inputs, choice, with_members=with_members)
        raise failures[0]

    def _resolve(
        self, inputs: Inputs, members: _Members, allowed: Mapping[str, list[str]], platform: PythonPlatform
    ) -> tuple[Locked, ...]:
        """Resolve with each framework at the newest of its `allowed` versions that suits."""
        folder = cache_folder() / "stand-ins" / projects().reviewed.isoformat()
        try:
            limits = _write_stand_ins(folder, allowed, platform.base)
        except OSError as error:
            raise InputError(f"Cannot write to {folder}: {error.strerror}.", "Set GPURIG_CACHE_DIR.") from None
        present = []
        if inputs.target.kind:
            present = list(select_keepable(Environment(Path(inputs.target.path)).distributions()))
        constraints = (*inputs.requirements.constraints, *inputs.stack.constraints, *members.constraints, *limits)
        resolution = Resolution(
            other_requirements=list(dict.fromkeys(members.lines)),
            constraints=constraints,
            excluded=members.excluded,
            installed={name: version for name, version in inputs.target.installed.items() if not _has_stand_in(name)},
            pip=replace(inputs.request.pip, hashes={}, require_hashes=False),
            may_build=self.may_build,
        )
        question = msgspec.json.encode([resolution, members, platform])
        if question in self._answers:
            return self._answers[question]
        # A folder of the user's can change at any time, and an environment's packages count by their metadata.
        path, unread = None, len(self.unread)
        if not (present or self.unread or any("file:" in line for line in members.lines)):
            changes = listings.list_changes((split(line)[0] for line in members.lines), self.sources)
            path = listings.find_answer_file(("resolution", question, folder.name, changes), self.sources)
        files = listings.read_answer(path, tuple[Locked, ...], self.sources)
        if files is None:
            resolution = replace(resolution, present=[each for each in present if not _has_stand_in(each.name)])
            files = self._run_uv(resolution, members, platform, folder)
            if len(self.unread) == unread:
                listings.write_answer(path, files)
        self._answers[question] = files
        return files

    def _run_uv(
        self, resolution: Resolution, members: _Members, platform: PythonPlatform, stand_ins: Path
    ) -> tuple[Locked, ...]:
        with tempfile.TemporaryDirectory(prefix="gpurig-") as own:
            for name, version, requires in members.stand_ins:
                write_placeholder(name, f"{version}+0", requires, Path(own))
            places = (stand_ins.as_uri(), Path(own).as_uri(), *self.sources.find_links)
            sources = replace(self.sources, find_links=places)
            while True:
                lines = [line for line in resolution.other_requirements if line not in self.unread]
                declared, replaced = self._declared | members.declared, {name for name, _, _ in members.stand_ins}
                readable = replace(
                    resolution,
                    other_requirements=lines,
                    excluded=(*resolution.excluded, *filter(None, map(_name_of, self.unread))),
                    declared={name: lines for name, lines in declared.items() if name not in replaced},
                )
                try:
                    return resolve(readable, platform, sources)
                except GpurigError as error:
                    wheelless = error.wheelless if isinstance(error, ConflictError) else frozenset()
                    if not (self._declare_archives(wheelless - self._declared.keys()) or self._skip(lines, error)):
                        raise

    def _skip(self, lines: Sequence[str], error: GpurigError) -> bool:
        """Let a plan go on without the requirements that cannot be read now. Returns whether there are any."""
        if self.may_build:
            return False
        skipped = []
        if isinstance(error, MissingPackageError) and self.lacks_indexes:
            skipped = [line for line in lines if split(line)[0] == error.name]
        elif isinstance(error, ConflictError) and self.lacks_indexes:
            skipped = [line for line in lines if split(line)[0] in error.absent]
        elif isinstance(error, NetworkError | StepError):
            skipped = [line for line in lines if "://" in line and "file://" not in line]
        self.unread += skipped
        return bool(skipped)

    def _declare_archives(self, names: Iterable[str], *, compiled_too: bool = False) -> bool:
        """Take what these packages require from their source archives' metadata. Returns whether any can be had so.

        Without `compiled_too`, one that has compiled wheels is left out: another Python may have one.
        """
        before, inputs = len(self._declared), self.inputs
        lines = (*inputs.requirements.other_requirements, *inputs.requirements.constraints)
        day = inputs.request.pip.exclude_newer or date.max.isoformat()
        for name in names:
            pins = [pin for own, pin, marker in map(split, lines) if own == name and pin and not marker]
            with suppress(GpurigError):
                wanted = check_index.parse_requirement(name + ",".join(pins))
                files = check_index.find_matching_files(wanted, self.sources)
                wheels = [pair for pair in files if pair[1].filename.endswith(".whl")]
                compiled = [link.filename for _, link in wheels if "-any." not in link.filename]
                if not compiled_too and any(suits_filename(inputs.platform, each) for each in compiled):
                    continue
                pure = {version for version, link in wheels if "-any." in link.filename}
                archives = [pair for pair in files if pair[0] not in pure and not pair[1].filename.endswith(".whl")]
                if archives := [pair for pair in archives if (pair[1].uploaded or "") <= day]:
                    newest = max(archives, key=lambda pair: pair[0])[1]
                    self._declared[name] = tuple(map(str, vendor_index.read_requirements(newest, self.sources)))
        return len(self._declared) > before


def _describe_members(inputs: Inputs, choice: Choice, python: str) -> _Members:
    """Let uv take any release of each member that would do. A build that is not on its index gets stand-ins."""
    found = _Members()
    replaced: set[str] = set()
    for offer in choice.offers:
        wanted, package = inputs.stack.members.get(offer.package.name), offer.package
        if wanted is None or wanted.is_measured:
            continue
        name = package.distribution or package.name
        replaced.update(wanted.names)
        found.excluded += [*rivals_of(name), *(other for other in wanted.names if other != name)]
        if not package.version:
            found.excluded.append(name)
            continue
        alternatives = stack.list_alternatives(offer, inputs, choice, python)
        if not alternatives:
            raise ConflictError(f"No build of {name} is left for Python {python}.", "Loosen its pin.")
        found.constraints += [name + _admit_only(alternatives, wanted.offers), *offer.constraints]
        if offer.route == "wheel":
            first, *others = list_pins(offer, inputs, choice)
            found.lines += others[max(offer.terms.parts - 1, 0) :]
        if package.index != "pypi":
            first = name
            versions = {each.package.version: each.terms.companions for each in alternatives}
            found.stand_ins += [(name, version, companions) for version, companions in versions.items()]
        elif offer.terms.is_archive:
            found.declared[name] = ()
        if wanted.is_asked or name not in wanted.names or name in inputs.target.installed:
            found.lines.append(first.partition("==")[0])
    lines = (*inputs.requirements.other_requirements, *inputs.stack.requires)
    found.lines += [line for line in lines if split(line)[0] not in replaced]
    found.lines += [split(line)[0] for line in inputs.stack.requires if split(line)[0] in replaced]
    return found


def _free_members(inputs: Inputs, choice: Choice) -> _Members:
    """The requirements as they were given, with no build script to run for a member."""
    built = [offer.package.name for offer in choice.offers if offer.package.index != "pypi" or offer.terms.is_archive]
    lines = [*inputs.requirements.other_requirements, *inputs.stack.requires]
    return _Members(lines, declared={name: () for name in built if not _has_stand_in(name)})


def _list_floors(inputs: Inputs, choice: Choice) -> list[str]:
    """For each chosen member on the user's index, the oldest release that the catalog knows."""
    floors = []
    for offer in choice.offers:
        wanted, name = inputs.stack.members.get(offer.package.name), offer.package.distribution or offer.package.name
        if wanted and offer.package.index == "pypi":
            versions = (each.package.version.partition("+")[0] for each in wanted.offers)
            floors.append(f"{name}>={min(filter(None, versions), key=number)}")
    return floors


def _name_of(line: str) -> str:
    """Empty for a bare path or URL."""
    if re.match(r"(-e )?[a-z+]+://", line):
        return ""
    return split(line)[0]


def _needs_build_script(line: str) -> bool:
    """Whether the line names a folder whose pyproject.toml does not state its name, version and requirements."""
    address = re.search(r"file:[^\s\[#]+", line)
    folder = http.local_path(address[0]) if address else None
    if folder is None or not folder.is_dir():
        return False
    with suppress(OSError, ValueError):
        project = tomllib.loads((folder / "pyproject.toml").read_text(encoding="utf-8")).get("project", {})
        return "version" not in project or bool(project.get("dynamic"))
    return True


def _admit_only(offers: Sequence[Offer], known: Sequence[Offer]) -> str:
    """A specifier for the releases of these offers, and for no other that is known."""
    versions = sorted({offer.package.version.partition("+")[0] for offer in offers}, key=Version)
    low, high = Version(versions[0]), Version(versions[-1])
    others = {offer.package.version.partition("+")[0] for offer in known} - {*versions, ""}
    return f">={low},<={high}" + "".join(f",!={each}" for each in sorted(others) if low < Version(each) < high)


def _frameworks_among(files: Iterable[Locked]) -> dict[str, str]:
    """The frameworks and companions, with their versions."""
    found = (file for file in files if _has_stand_in(file.name))
    return {framework_of(file.name) or file.name: file.version.partition("+")[0] for file in found}


def _follow_pins(inputs: Inputs, choice: Choice, needed: dict[str, str], python: str, holder: str) -> Inputs:
    """Hold the chosen frameworks to the versions that the packages allow, and the plan to their Python."""
    if choice.chosen and python != choice.python:
        inputs = replace(inputs, request=replace(inputs.request, python=python))
    chosen = {each.offer.package.name: number(each.offer.package.version)[:3] for each in choice.chosen}
    moved = {name: version for name, version in needed.items() if name in chosen and number(version) != chosen[name]}
    return replace(inputs, requirements=with_pulled_in(inputs.requirements, moved, holder))


def _with_constraints(inputs: Inputs, constraints: Sequence[str]) -> Inputs:
    requirements = replace(inputs.requirements, constraints=(*inputs.requirements.constraints, *constraints))
    return replace(inputs, requirements=requirements)


def _pythons_to_try(inputs: Inputs, choice: Choice, preferred: str) -> list[str]:
    """The preferred one, and then the older ones that the project allows, unless the Python is fixed."""
    if inputs.python:
        return [preferred]
    usable = {python for each in choice.considered if each.verdict != "fails" for python in each.pythons}
    older = [python for python in usable or projects().pythons if number(python) < number(preferred)]
    pythons = [preferred, *sorted(older, key=number, reverse=True)]
    allowed = [python for python in pythons if admits(inputs.request.requires_python, f"{python}.99")]
    newer = [python for python in projects().pythons if admits(inputs.request.requires_python, f"{python}.99")]
    return allowed or newer[:1] or pythons


def _versions_to_try(choice: Choice, python: str) -> Iterator[dict[str, list[str]]]:
    """By framework, the usable versions: first only up to the chosen one, then with the newer ones too."""
    chosen = {each.offer.package.name: number(each.offer.package.version) for each in choice.chosen}
    chosen = {name: version for name, version in chosen.items() if framework_of(name)}
    usable: dict[str, list[str]] = {name: [] for name in chosen}
    for candidate in choice.considered:
        if candidate.verdict != "fails" and python in candidate.pythons and candidate.offer.package.name in usable:
            usable[candidate.offer.package.name].append(candidate.offer.package.version)
    up_to_chosen = {name: [each for each in usable[name] if number(each) <= chosen[name]] for name in chosen}
    yield up_to_chosen
    if usable != up_to_chosen:
        yield usable


def _has_stand_in(name: str) -> bool:
    return bool(framework_of(name) or parent_of(name))


def _write_stand_ins(folder: Path, allowed: Mapping[str, list[str]], platform: Platform) -> list[str]:
    """Write the stand-ins, and return the constraints that keep each framework to its allowed versions."""
    folder.mkdir(parents=True, exist_ok=True)
    limits = []
    for name, info in frameworks().items():
        known = {short(version, 3) for version in releases_for(name, platform)}
        versions = sorted({short(version, 3) for version in allowed.get(name, ())} or known, key=number)
        if not versions:
            continue
        excluded = "".join(f",!={version}" for version in sorted(known.difference(versions)))
        for distribution in info.distributions:
            limits.append(f"{distribution}>={versions[0]},<={versions[-1]}{excluded}")
            for version in versions:
                _write_stand_in(folder, distribution, version)
        for companion in info.companions:
            _write_companion_stand_ins(folder, companion, name)
    return limits


def _write_companion_stand_ins(folder: Path, companion: str, framework: str) -> None:
    paired: dict[str, list[str]] = {}
    for framework_version, versions in pairings(companion).items():
        for version in versions:
            paired.setdefault(version, []).append(framework_version)
    for version, partners in paired.items():
        _write_stand_in(folder, companion, version, f"Requires-Dist: {framework}>={partners[0]},<={partners[-1]}\n")


def _write_stand_in(folder: Path, name: str, version: str, requires: str = "") -> None:
    # A numeric local part outranks the real release and any variant of it.
    stem = f"{name.replace('-', '_')}-{version}+0"
    path, draft = folder / f"{stem}-py3-none-any.whl", folder / f".{os.getpid()}"
    if path.exists():
        return
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}+0\n{requires}"
    with zipfile.ZipFile(draft, "w") as wheel:
        wheel.writestr(f"{stem}.dist-info/METADATA", metadata)
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{stem}.dist-info/RECORD", "")
    draft.replace(path)
