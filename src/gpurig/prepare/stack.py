"""Find a stack's members among the requirements and the resolved files, and look their builds up."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from gpurig.catalog import recipes
from gpurig.catalog.builds import tables
from gpurig.catalog.load import is_measured, matches
from gpurig.catalog.members import member_tables, undeclared
from gpurig.catalog.packages import (
    extension_host,
    framework_of,
    is_gpu_library,
    is_member,
    package_info,
    projects,
    rivals_of,
)
from gpurig.catalog.releases import Release, group, pythons_within, releases_for
from gpurig.core.actions import Locked
from gpurig.core.choice import ANY_TOOLKIT, Choice, Offer, WantedMember
from gpurig.core.environment import Member
from gpurig.core.errors import NetworkError
from gpurig.core.findings import Finding, unknown_build
from gpurig.core.needs import IndexFile, Needs, variant_of
from gpurig.core.request import RequestedFramework
from gpurig.core.sources import Sources
from gpurig.core.versions import applies, join_specifiers, number, overlap, split
from gpurig.offers import members as offers_of
from gpurig.prepare import build_inputs, listings
from gpurig.resolve.choose import select_gpus
from gpurig.resolve.members import MemberJudge, host_of, list_allowed, suits
from gpurig.resolve.requirements import Inputs, with_pulled_in

# A distribution with one of these in its name is some GPU's build of its package, so another GPU's may replace it.
_NAMES_A_GPU = re.compile(r"-(?:gpu|cuda|cu\d|rocm)")
_TOOLKIT_SUFFIX = re.compile(r"-cu\d+$")
_LABEL = re.compile(r"\+[\w.]+")


class Found(NamedTuple):
    inputs: Inputs
    notes: tuple[Finding, ...] = ()


def add_requested_members(inputs: Inputs, sources: Sources, *, must_know: bool) -> Found:
    """Add the members that the request names, and those that an earlier install chose."""
    if any(requested.extensions for requested in inputs.requirements.frameworks):
        inputs = build_inputs.look_up_extensions(inputs, sources, must_know=must_know)
    names = [split(line)[0] for line in inputs.requirements.other_requirements if _is_by_name(line, inputs)]
    names += [name for requested in inputs.requirements.frameworks for name in requested.extensions]
    if record := inputs.target.record:
        kept = [each.name for each in record.stack if each.name in inputs.target.installed]
        names += [name for name in kept if _may_stay(name, inputs, names)]
    inputs = _follow_kernel_compiler(inputs)
    notes = []
    for name, distributions in _group(names, inputs).items():
        try:
            inputs = _add_member(inputs, name, distributions, sources, must_know)
        except NetworkError as error:
            if must_know or not inputs.requirements.frameworks:
                raise
            summary = f"Which build of {name} fits is unknown until `install` reads its index. {error}"
            notes.append(Finding("assumption", "note", summary, package=name))
    inputs = replace(inputs, stack=replace(inputs.stack, is_searched=True))
    return Found(choose_leader(inputs), tuple(notes))


def add_resolved_members(inputs: Inputs, files: Sequence[Locked], sources: Sources, must_know: bool) -> Inputs:
    """Add the members among these files, and what the files need without declaring it."""
    chosen_here = inputs.stack.members.keys()
    rows = [
        undeclared(name, file.version) for file in files if (name := package_info(file.name).name) not in chosen_here
    ]
    requires = tuple(dict.fromkeys(line for row in rows for line in row.requires))
    constraints = tuple(dict.fromkeys(line for row in rows for line in row.constraints))
    inputs = replace(inputs, stack=replace(inputs.stack, requires=requires, constraints=constraints))
    inputs = _exclude_rivals(inputs, files)

    names = [file.name for file in files if not file.direct and file.name not in inputs.request.pip.excluded]
    names += [split(line)[0] for line in requires]
    for name, distributions in _group(names, inputs).items():
        wanted = inputs.stack.members.get(name)
        if wanted is None:
            inputs = _add_member(inputs, name, distributions, sources, must_know)
            inputs = _bound_by(inputs, name, [file for file in files if file.name in distributions])
    return choose_leader(inputs)


def follow_versions(inputs: Inputs, choice: Choice, files: Sequence[Locked]) -> Inputs:
    """Prefer for each member the release that uv took, among those that it was offered."""
    versions = {file.name: file.version.partition("+")[0] for file in files}
    for offer in choice.offers:
        wanted, package = inputs.stack.members.get(offer.package.name), offer.package
        version = versions.get(package.distribution or package.name)
        if wanted and not wanted.is_measured and package.version and version not in (None, package.version):
            inputs = _with_member(inputs, replace(wanted, resolved=version))
    return inputs


def give_way(inputs: Inputs, choice: Choice, python: str, files: Sequence[Locked]) -> Inputs:
    """The chosen builds do not resolve, and these files do. Bound each member by what the others accept of it."""
    for offer in choice.offers:
        wanted = inputs.stack.members.get(offer.package.name)
        taken = [file.version.partition("+")[0] for file in files if package_info(file.name).name == offer.package.name]
        tried = [each.package.version for each in list_alternatives(offer, inputs, choice, python)] if wanted else []
        if wanted and taken and all(tried) and taken[0] not in tried and not wanted.is_measured:
            bounds = ",".join([f"<={taken[0]}", *(f"!={version}" for version in dict.fromkeys(tried))])
            inputs = _with_member(inputs, replace(wanted, specifier=join_specifiers(wanted.specifier, bounds)))
            if not list_allowed(inputs.stack.members[wanted.name], inputs):
                inputs = _leave_to_uv(inputs, wanted.name)
    return choose_leader(inputs)


def list_alternatives(offer: Offer, inputs: Inputs, choice: Choice, python: str) -> list[Offer]:
    """The builds of a member that would do as well as the chosen one, but for their release."""
    wanted, leader = inputs.stack.members[offer.package.name], choice.chosen[0]
    if offer is leader.offer:
        usable = [each for each in choice.considered if each.verdict != "fails" and python in each.pythons]
        offers = [each.offer for each in usable if each.driver == leader.driver and each.members == leader.members]
        allowed = {each.package.version for each in list_allowed(wanted, inputs)}
        offers = [each for each in offers if each.package.version in allowed]
    else:
        host = next(candidate for candidate in choice.chosen if offer in candidate.members)
        options = MemberJudge(inputs, choice.gpus).rank(wanted, host_of(host))
        offers = [each.offer for each in options if each.fit.verdict != "fails" and python in each.pythons]
    return [each for each in offers if _kind_of(each) == _kind_of(offer)]


def add_measured(inputs: Inputs, files: Sequence[Locked], needs: Mapping[str, Needs]) -> Inputs:
    """Add the files in which GPU code was found, and list the members whose build is left to uv."""
    members = {name: wanted for name, wanted in inputs.stack.members.items() if not wanted.is_measured}
    named = {split(line)[0] for line in inputs.requirements.other_requirements}
    others = []
    for file in files:
        own = needs.get(file.name, Needs())
        has_kernels = own.device not in (None, "cpu", "mps")  # on a Mac, Metal also draws
        if package_info(file.name).name in members or not (is_member(file.name) or has_kernels):
            continue
        index = "local" if file.direct else "pypi"
        if offer := offers_of.measured_offer(file.name, file.version, own, inputs.platform):
            offer = replace(offer, package=replace(offer.package, index=index))
            members[file.name] = WantedMember(
                name=file.name, offers=(offer,), is_asked=file.name in named, is_measured=True
            )
            continue
        variant = variant_of(own) if own.device else ANY_TOOLKIT
        reason = "gpurig knows no other build of it, so it is the one that the requirements resolve to."
        others.append(
            Member(name=file.name, version=file.version, variant=variant, index=index, route="wheel", reason=reason)
        )
    return choose_leader(replace(inputs, stack=replace(inputs.stack, members=members, others=tuple(others))))


def add_unread(inputs: Inputs, lines: Iterable[str]) -> Inputs:
    """List the members that are named by the URL of a wheel which could not be read."""
    others = list(inputs.stack.others)
    for line in lines:
        name, wheel = split(line)[0], re.search(r"/[^-/]+-([\w.]+)[^/]*\.whl", line)
        if wheel and is_member(name):
            reason = "It is the wheel that the requirements name."
            others.append(
                Member(name=name, version=wheel[1], variant=ANY_TOOLKIT, index="local", route="wheel", reason=reason)
            )
    return replace(inputs, stack=replace(inputs.stack, others=tuple(others)))


def report_unknown_builds(inputs: Inputs) -> Iterator[Finding]:
    """A warning for each package of the catalog whose build was left to uv."""
    for other in inputs.stack.others:
        if member_tables(package_info(other.name).name).wheels and other.index != "local":
            summary = f"gpurig does not know the builds of {other.name} {other.version} for {inputs.platform.key}."
            yield replace(unknown_build(summary), package=other.name)


def choose_leader(inputs: Inputs) -> Inputs:
    """Where no framework is requested, let one member stand in its place: its build then sets the toolkit."""
    requirements, members = inputs.requirements, inputs.stack.members
    frameworks = tuple(requested for requested in requirements.frameworks if framework_of(requested.framework))
    inputs = replace(
        inputs,
        requirements=replace(requirements, frameworks=frameworks),
        stack=replace(inputs.stack, is_cpu_only=False),
    )
    if frameworks or not members:
        return inputs
    device, _ = select_gpus(inputs)

    def has_build(wanted: WantedMember, device: str) -> bool:
        offers = MemberJudge(inputs, ()).list_offers(wanted) if device == "cpu" else list_allowed(wanted, inputs)
        return any(suits(offer, device) and _can_make(offer, device, inputs) for offer in offers)

    def preference(wanted: WantedMember) -> tuple[bool, ...]:
        follows = all(offer.package.variant == ANY_TOOLKIT for offer in wanted.offers)
        return wanted.cpu, not has_build(wanted, device), wanted.is_measured, follows, not wanted.is_asked

    leader = min(members.values(), key=preference)
    is_idle = device != "cpu" and not inputs.requirements.device and (leader.cpu or not has_build(leader, device))
    is_cpu_only = is_idle and all(has_build(wanted, "cpu") for wanted in members.values())
    requirements = replace(requirements, frameworks=(RequestedFramework(framework=leader.name),))
    return replace(inputs, requirements=requirements, stack=replace(inputs.stack, is_cpu_only=is_cpu_only))


def with_saved_members(inputs: Inputs, offers: Iterable[Offer]) -> Inputs:
    """The inputs of a replay: each member has the one build that the saved plan holds."""
    for offer in offers:
        if not framework_of(offer.package.name):
            wanted = WantedMember(name=offer.package.name, offers=(offer,), cpu=offer.package.variant == "cpu")
            inputs = _with_member(inputs, wanted)
    requirements = replace(inputs.requirements, other_requirements=())
    return choose_leader(replace(inputs, requirements=requirements))


def drop_members(inputs: Inputs, names: Collection[str]) -> Inputs:
    members = {name: wanted for name, wanted in inputs.stack.members.items() if name not in names}
    return choose_leader(replace(inputs, stack=replace(inputs.stack, members=members)))


def _follow_kernel_compiler(inputs: Inputs) -> Inputs:
    """The compiler that a framework pins runs only beside it, and a pin on the one is a pin on the other."""
    compiler, requirements = projects().kernel_compiler, inputs.requirements
    names = {package_info(row.name).name for row in compiler.names}
    lines = [line for line in requirements.other_requirements if split(line)[0] in names and _is_by_name(line, inputs)]
    if not lines or not compiler.is_for(inputs.platform):
        return inputs
    if not requirements.frameworks:
        requirements = with_pulled_in(requirements, {compiler.framework: ""}, lines[0])
    held = {}
    for line in lines:
        unsuited = [
            release
            for release, version in compiler.versions.items()
            if not overlap(_LABEL.sub("", split(line)[1]), f"=={version}.*")
        ]
        if unsuited:
            held[line] = ",".join(f"!={release}.*" for release in unsuited)
            held[line] += f",>={min(compiler.versions, key=number)}"
    frameworks = tuple(
        replace(each, held_by=each.held_by | held) if each.framework == compiler.framework else each
        for each in requirements.frameworks
    )
    return replace(inputs, requirements=replace(requirements, frameworks=frameworks))


def _is_by_name(line: str, inputs: Inputs) -> bool:
    """Whether the line asks an index for a package, on this platform and with a Python that is known."""
    name, _, marker = split(line)
    if "://" in line or name in inputs.request.pip.package_indexes or ("python_" in marker and not inputs.python):
        return False
    return applies(marker, inputs.platform, inputs.python)


def _may_stay(name: str, inputs: Inputs, asked: Sequence[str]) -> bool:
    """Whether an installed member is chosen again, so that a new framework cannot leave it behind."""
    assert inputs.target.record
    member = next(each for each in inputs.target.record.stack if each.name == name)
    is_replaced = any(package_info(other).name == package_info(name).name for other in asked)
    return package_info(name).gpu_bound and member.index != "local" and not is_replaced


def _group(distributions: Iterable[str], inputs: Inputs) -> dict[str, list[str]]:
    """By package, those of these names for which gpurig may choose a build."""
    extensions = {name for requested in inputs.requirements.frameworks for name in requested.extensions}
    by_url = {split(line)[0] for line in inputs.requirements.other_requirements if "://" in line}
    left_alone = {package_info(name).name for name in (*by_url, *(other.name for other in inputs.stack.others))}
    found: dict[str, list[str]] = {}
    for name in dict.fromkeys(distributions):
        package = package_info(name).name
        if name in extensions or (is_member(name) and package not in left_alone and _is_choosable(name, inputs)):
            found.setdefault(package, []).append(name)
    return found


def _is_choosable(name: str, inputs: Inputs) -> bool:
    """Not so for a part of the package, or for a build that only its name can ask for, as one for OpenVINO."""
    info = package_info(name)
    if name in (info.name, info.cpu_distribution, *info.aliases):
        return True
    if name in offers_of.list_distributions(info.name, inputs.platform):
        return True
    return bool(rivals_of(name) and _NAMES_A_GPU.search(name))


def _add_member(inputs: Inputs, name: str, distributions: Sequence[str], sources: Sources, must_know: bool) -> Inputs:
    """The inputs with this member, unless none of its builds is of a release that is wanted."""
    info, specifier, extras, is_asked = package_info(name), "", set(), False
    for line in inputs.requirements.other_requirements:
        if split(line)[0] in distributions and _is_by_name(line, inputs):
            specifier, is_asked = join_specifiers(specifier, split(line)[1]), True
            extras.update(re.findall(r"[\w-]+", "".join(re.findall(r"^[\w.-]+\s*\[(.*?)\]", line))))
    for requested in inputs.requirements.frameworks:
        for distribution in requested.extensions.keys() & distributions:
            specifier, is_asked = join_specifiers(specifier, requested.extensions[distribution]), True

    offers = _list_offers(name, specifier, inputs, sources, must_know)
    own = [offer for offer in offers if (offer.package.distribution or name) in distributions]
    if _belongs_to_suite(distributions, inputs, is_asked):
        offers = own
    is_cpu_name = bool(own) and all(offer.package.variant == "cpu" for offer in own) and len(own) < len(offers)
    wanted = WantedMember(
        name=name,
        offers=tuple(offers),
        specifier=_LABEL.sub("", specifier),
        extras=tuple(sorted(extra for extra in extras if not re.fullmatch(r"(?:cu|cuda|rocm)[\d-]+x?", extra))),
        names=tuple(distributions),
        is_asked=is_asked,
        cpu=list(distributions) == [info.cpu_distribution] or (is_cpu_name and not is_asked),
    )
    if not list_allowed(wanted, inputs) and not _has_all_builds_listed(wanted):
        return inputs

    inputs = replace(_with_member(inputs, wanted), found=(*inputs.found, *offers_of.brought_frameworks(offers)))
    if info.built_against and info.built_against not in inputs.requirements.order:
        inputs = _with_framework(inputs, info.built_against, name)
    elif any(offer.terms.framework for offer in offers) and not info.built_against:
        inputs = _with_framework(inputs, extension_host(), name)
    return inputs


def _belongs_to_suite(distributions: Sequence[str], inputs: Inputs, is_asked: bool) -> bool:
    """Whether it is needed under a name such as cudf-cu12 by others of that suffix, which gpurig cannot exchange."""
    suffix = _TOOLKIT_SUFFIX.search(distributions[0])
    if suffix is None:
        return False
    named = (split(line)[0] for line in inputs.requirements.other_requirements)
    return not is_asked or any(name.endswith(suffix[0]) and not _is_chosen_or_library(name) for name in named)


def _is_chosen_or_library(name: str) -> bool:
    return is_member(name) or is_gpu_library(name)


def _has_all_builds_listed(wanted: WantedMember) -> bool:
    """Whether having no offer means that there is no build, rather than that the catalog does not know it."""
    paired_by = package_info(wanted.name).paired_by
    if paired_by == "pin":
        return wanted.is_asked and not wanted.offers
    return paired_by == "compiling"


def _with_framework(inputs: Inputs, framework: str, holder: str) -> Inputs:
    return replace(inputs, requirements=with_pulled_in(inputs.requirements, {framework: ""}, holder))


def _with_member(inputs: Inputs, wanted: WantedMember) -> Inputs:
    return replace(inputs, stack=replace(inputs.stack, members=inputs.stack.members | {wanted.name: wanted}))


def _leave_to_uv(inputs: Inputs, name: str) -> Inputs:
    other = Member(name=name, version="", variant=ANY_TOOLKIT, index="pypi", route="wheel")
    inputs = replace(inputs, stack=replace(inputs.stack, others=(*inputs.stack.others, other)))
    return drop_members(inputs, [name])


def _bound_by(inputs: Inputs, name: str, files: Sequence[Locked]) -> Inputs:
    """Another distribution may replace these files, and uv would not hold that one to their dependents' bounds."""
    wanted = inputs.stack.members.get(name)
    if wanted is None or not files:
        return inputs
    oldest = min((file.version.partition("+")[0] for file in files), key=number)
    bounded = replace(wanted, specifier=join_specifiers(wanted.specifier, f"<={oldest}"))
    if not list_allowed(bounded, inputs) and not wanted.is_asked and package_info(name).paired_by is None:
        return _leave_to_uv(inputs, name)  # its dependents need a release from before those that the catalog knows
    if len(offers_of.list_distributions(name, inputs.platform)) > 1 and list_allowed(bounded, inputs):
        return _with_member(inputs, bounded)
    return inputs


def _exclude_rivals(inputs: Inputs, files: Sequence[Locked]) -> Inputs:
    """Where the user has picked a distribution that gpurig does not choose, no other may overwrite its files."""
    named = {split(line)[0] for line in inputs.requirements.other_requirements}
    picked = [file.name for file in files if file.name in named and not _group([file.name], inputs)]
    rivals = {rival for name in picked if is_member(name) for rival in rivals_of(name)} - set(picked)
    if not (unwanted := sorted(rivals & {file.name for file in files})):
        return inputs
    pip = replace(inputs.request.pip, excluded=(*inputs.request.pip.excluded, *unwanted))
    return replace(inputs, request=replace(inputs.request, pip=pip))


def _kind_of(offer: Offer) -> tuple[object, ...]:
    package = offer.package
    return offer.route, package.distribution, package.index, package.variant


def _can_make(offer: Offer, device: str, inputs: Inputs) -> bool:
    if offer.route != "source":
        return True
    recipe = recipes.settings(recipes.Subject(name=offer.package.name, device=device))
    return recipes.can_compile_on(inputs.platform, device) and (device == "cpu" or bool(recipe.toolkits))


def _list_offers(name: str, specifier: str, inputs: Inputs, sources: Sources, must_know: bool) -> list[Offer]:
    """Every build of the package that could be had for this platform."""
    platform, info = inputs.platform, package_info(name)
    is_extension = any(name in requested.extensions for requested in inputs.requirements.frameworks)
    device, _ = select_gpus(inputs)
    has_recipe = any(matches(device, row.get("devices", "*")) for row in tables(name).recipe)
    can_compile = has_recipe or is_extension or info.paired_by == "compiling"
    names = offers_of.list_distributions(name, platform, on_pypi=True)
    files: dict[str, Sequence[IndexFile]] = {}
    for distribution in (each for each in names if not is_measured(each)):
        rows = listings.list_rows(distribution, sources)
        files[distribution] = sorted(rows, key=lambda row: row.filename.endswith(".whl"))  # the last one counts
    releases = {distribution: group(rows, platform) for distribution, rows in files.items()}
    releases |= {each: releases_for(each, platform) for each in (name, *names) if is_measured(each)}

    offers = []
    if extension := inputs.extensions.get(name):
        offers += [offers_of.local_offer(name, wheel, platform) for wheel in extension.wheels]
    offers += offers_of.wheel_offers(name, releases, platform)
    if can_compile:
        compilable = _list_compilable(name, specifier, inputs, sources, must_know)
        offers += [offers_of.compiled_offer(name, release, platform) for release in compilable]
    return offers


def _list_compilable(name: str, specifier: str, inputs: Inputs, sources: Sources, must_know: bool) -> list[Release]:
    """The releases that have a source. One without a version stands for a source that tells its own."""
    recipe = recipes.settings(recipes.Subject(name=name, device="cuda"))
    any_python = dict.fromkeys(pythons_within(".."), IndexFile(filename="", version=""))
    unversioned = [Release("", projects().reviewed.isoformat(), any_python)]
    if name in inputs.request.build.sources or (recipe.git and "{version}" not in recipe.ref):
        return unversioned
    if is_measured(name):  # a release whose wheel is pure Python has nothing to compile
        return [each for each in releases_for(name, inputs.platform).values() if "-any." not in each.sample.filename]
    with suppress(*(() if must_know else (NetworkError,))):
        rows = listings.list_rows(name, sources)
        if not recipe.git:
            rows = [row for row in rows if row.filename.endswith(".tar.gz")]
        return list(group(rows, inputs.platform).values()) or unversioned
    if pin := re.fullmatch(r"===?([\w.]+)", specifier):  # without the index, this still tells which recipe applies
        return [replace(unversioned[0], version=pin[1])]
    return unversioned
