"""What a choice depends on, and how a request is sorted into frameworks, companions and other requirements."""

import re
from collections.abc import Iterable
from datetime import date

from msgspec import Struct
from msgspec.structs import replace

from gpurig.catalog.packages import (
    asks_for_cpu,
    extension_host,
    framework_of,
    is_extension,
    package_info,
    parent_of,
    pinned_framework,
)
from gpurig.catalog.releases import releases_for
from gpurig.core.choice import Extension, Offer, Stack
from gpurig.core.environment import Target
from gpurig.core.errors import InputError
from gpurig.core.findings import Finding
from gpurig.core.machine import Device, Machine, Platform
from gpurig.core.needs import device_of, local_label, local_variant
from gpurig.core.request import Request, RequestedFramework, Requirements
from gpurig.core.versions import PLAIN, admits, applies, canonical, join_specifiers, short, split
from gpurig.lazy import packaging

_UNNAMED = re.compile(r"(-e )?[a-z+]+://")  # a project whose name only its own files tell
# Extras that pick a GPU stack. gpurig picks it itself.
_STACK_EXTRA = re.compile(r"cpu|and-cuda|cuda.*|rocm.*|device-.*")


class Inputs(Struct, frozen=True, kw_only=True):
    """Everything that a choice depends on."""

    machine: Machine
    request: Request
    requirements: Requirements
    target: Target
    today: date
    is_other_machine: bool = False  # the machine is not the one that gpurig runs on
    found: tuple[Offer, ...] = ()  # builds beyond the catalog: community wheels, and newer releases
    channel: dict[str, tuple[Offer, ...]] = {}  # conda-forge's builds, for the frameworks whose listing has been read
    only: tuple[Offer, ...] = ()  # where given, the one set of builds to choose among: a saved plan's, or a fleet's
    build_host: Machine | None = None  # the cores and memory of the machine that compiles, where that is another
    extensions: dict[str, Extension] = {}
    stack: Stack = Stack()  # the other GPU-bound packages
    ruled_out: dict[str, Finding] = {}  # what turned out not to work, by an offer's key or an index's name
    misfit: Finding | None = None  # another requirement that cannot run here in any release that is allowed

    @property
    def platform(self) -> Platform:
        return self.machine.platform

    @property
    def arch(self) -> str:
        return self.platform.arch

    @property
    def python(self) -> str | None:
        """The Python that the request or the environment fixes, such as "3.12"."""
        fixed = self.request.python or self.target.python
        return short(fixed) if fixed else None

    @property
    def uncatalogued(self) -> tuple[str, ...]:
        """The other requirements whose pins on a framework only their index can tell."""
        return tuple(
            text for text in self.requirements.other_requirements if not _has_catalogued_pin(text, self.platform)
        )

    def was_compiled(self, name: str) -> bool:
        """Whether the environment's copy of this package is one that gpurig built from source."""
        return self.target.record is not None and name in self.target.record.compiled


class _Spec(Struct, frozen=True):
    """One requirement of the request."""

    text: str
    name: str
    specifier: str = ""
    marker: str = ""
    extras: frozenset[str] = frozenset()
    url: str | None = None


_Frameworks = dict[str, RequestedFramework]


def read_requirements(request: Request, target: Target, platform: Platform) -> Requirements:
    """The request's specs and constraints, grouped by framework, with what the environment has to keep."""
    python = request.python
    if not python and target.python:
        python = short(target.python)
    frameworks: _Frameworks = {}
    order, others = [], []
    devices: set[Device | None] = set()
    for spec in (_parse(text.strip()) for text in request.specs):
        is_compiled = not framework_of(spec.name) and _is_extension(spec, request)
        owner = _owner_of(spec)
        if not is_compiled and owner is None:
            others.append(spec.text)
        elif not applies(spec.marker, platform, python):
            continue
        elif is_compiled:
            _add_extension(frameworks, spec)
        elif owner:
            _add_spec(frameworks, owner, spec)
            devices.add(request.device or _implied_device(spec))
            if pinned_framework(spec.name):
                others.append(spec.text)
            else:
                order.append(framework_of(spec.name) or spec.name)
    own_builds = {name for name in target.from_files if parent_of(name) and not request.upgrade}
    _add_installed(frameworks, target, _list_given_companions(others) | own_builds)
    constraints = []
    for spec in map(_parse, request.constraints):
        owner = _constrained_framework(spec, frameworks)
        if owner and applies(spec.marker, platform, python):
            _add_spec(frameworks, owner, spec)
        else:
            constraints.append(spec.text)
    for requested in frameworks.values():
        order += [requested.framework, *requested.companions]
    return Requirements(
        frameworks=tuple(frameworks.values()),
        order=tuple(dict.fromkeys(order)),
        other_requirements=tuple(others),
        constraints=tuple(constraints),
        device=request.device or _only_device(devices),
    )


def depends_on_python(request: Request) -> bool:
    """Whether a marker makes a framework's requirements differ from one Python to the next."""
    specs = (_parse(text.strip()) for text in (*request.specs, *request.constraints) if "python_" in text)
    return any(
        framework_of(spec.name) or parent_of(spec.name) or pinned_framework(spec.name) or _is_extension(spec, request)
        for spec in specs
        if "python_" in spec.marker
    )


def with_pulled_in(requirements: Requirements, versions: dict[str, str], holder: str) -> Requirements:
    """Add the frameworks and companions that `holder` depends on. A framework with a version is held to it."""
    frameworks = {requested.framework: requested for requested in requirements.frameworks}
    given = _list_given_companions(requirements.other_requirements)
    for name, version in versions.items():
        owner = parent_of(name) or name
        if name in given:
            _add_spec(frameworks, owner, _parse(owner))
            continue
        _add_spec(frameworks, owner, _parse(name))
        if version and name == owner:
            held_by = frameworks[owner].held_by | {holder: f"=={version}.*"}
            frameworks[owner] = replace(frameworks[owner], held_by=held_by)
    order = tuple(dict.fromkeys((*requirements.order, *versions)))
    return replace(requirements, frameworks=tuple(frameworks.values()), order=order)


def _has_catalogued_pin(requirement: str, platform: Platform) -> bool:
    name, specifier, _ = split(requirement)
    return bool(pinned_framework(name)) and any(admits(specifier, version) for version in releases_for(name, platform))


def _parse(text: str) -> _Spec:
    if plain := PLAIN.fullmatch(text):
        return _Spec(text, canonical(plain[1]), plain[2] or "")
    if _UNNAMED.match(text):
        return _Spec(text, canonical(text))
    try:
        parsed = packaging.requirements.Requirement(text)
    except packaging.requirements.InvalidRequirement as error:
        fix = "Write it as pip does, such as torch==2.5.1."
        corrected = re.sub(r"(?<![=<>!~])=(?!=)", "==", text)
        if corrected != text:
            fix = f"Did you mean {corrected}?"
        raise InputError(f"{text!r} is not a requirement: {str(error).splitlines()[0]}.", fix) from None
    return _Spec(
        text,
        name=canonical(parsed.name),
        specifier=str(parsed.specifier),
        marker=str(parsed.marker or ""),
        extras=frozenset(map(canonical, parsed.extras)),
        url=parsed.url,
    )


def _owner_of(spec: _Spec) -> str | None:
    """The framework whose choice the spec narrows. A companion or dependent with a URL is an ordinary requirement."""
    if spec.url:
        return framework_of(spec.name)
    return framework_of(spec.name) or parent_of(spec.name) or pinned_framework(spec.name)


def _is_extension(spec: _Spec, request: Request) -> bool:
    """A companion or a dependent counts only with a source of its own; otherwise its pin picks its release."""
    info = package_info(spec.name)
    if info.gpu_bound and not info.built_against:
        return False
    if spec.name in request.build.sources:
        return True
    if spec.url or parent_of(spec.name) or pinned_framework(spec.name):
        return False
    return spec.name in request.build.wanted or is_extension(spec.name)


def _add_extension(frameworks: _Frameworks, spec: _Spec) -> None:
    host = extension_host(spec.name)
    requested = frameworks.get(host) or RequestedFramework(framework=host)
    frameworks[host] = replace(requested, extensions=requested.extensions | {spec.name: spec.specifier})


def _add_spec(frameworks: _Frameworks, owner: str, spec: _Spec) -> None:
    """Narrow the framework `owner` by a spec of itself, of a companion or of a dependent."""
    requested = frameworks.get(owner) or RequestedFramework(framework=owner)
    specifier = re.sub(r"\+[\w.-]+", "", spec.specifier)
    if label := local_label(spec.specifier):
        requested = _with_label(requested, label, spec)
    if framework_of(spec.name):
        extras = {extra for extra in spec.extras if not _STACK_EXTRA.fullmatch(extra)}
        frameworks[owner] = replace(
            requested,
            specifier=join_specifiers(requested.specifier, specifier),
            extras=tuple(sorted(extras.union(requested.extras))),
            wheel=spec.url or requested.wheel,
        )
    elif parent_of(spec.name):
        specifier = join_specifiers(requested.companions.get(spec.name, ""), specifier)
        frameworks[owner] = replace(requested, companions=requested.companions | {spec.name: specifier})
    else:
        specifier = join_specifiers(requested.dependents.get(spec.name, ""), specifier)
        frameworks[owner] = replace(requested, dependents=requested.dependents | {spec.name: specifier})


def _with_label(requested: RequestedFramework, label: str, spec: _Spec) -> RequestedFramework:
    variant = local_variant(f"+{label}")
    if requested.label and (requested.variant or requested.label) != (variant or label):
        raise InputError(
            f"{spec.text} does not go with the +{requested.label} build of {requested.framework}.",
            "Give them the same label, or none.",
        )
    if pinned_framework(spec.name):
        label = variant or ""  # the rest of its label is its own, not the framework's
    return replace(requested, variant=variant, label=label or requested.label)


def _list_given_companions(others: Iterable[str]) -> set[str]:
    """Those that the user names by a file or URL. No build of them is chosen: it would conflict with that one."""
    return {spec.name for spec in map(_parse, others) if spec.url and parent_of(spec.name)}


def _add_installed(frameworks: _Frameworks, target: Target, given: set[str]) -> None:
    """Add what the environment holds and a change must not break: gpurig's own builds, and the companions of any."""
    recorded = []
    if target.record:
        recorded = [own.name for own in target.record.packages if (own.distribution or own.name) in target.installed]
    owners = {*frameworks, *recorded}
    companions = [name for name in target.installed if parent_of(name) in owners and name not in recorded]
    compiled = {name for requested in frameworks.values() for name in requested.extensions}
    for name in recorded + companions:
        if name not in compiled | given:
            _add_spec(frameworks, framework_of(name) or parent_of(name) or name, _parse(name))


def _constrained_framework(constraint: _Spec, frameworks: _Frameworks) -> str | None:
    """The requested framework that a constraint narrows, by its own name or by that of a requested companion."""
    if framework_of(constraint.name) in frameworks:
        return framework_of(constraint.name)
    parent = parent_of(constraint.name)
    if parent in frameworks and constraint.name in frameworks[parent].companions:
        return parent
    return None


def _implied_device(spec: _Spec) -> Device | None:
    if variant := local_variant(spec.specifier.lower()):
        return device_of(variant)
    if asks_for_cpu(spec.name, spec.extras):
        return "cpu"
    return None


def _only_device(implied: set[Device | None]) -> Device | None:
    devices = sorted(device for device in implied if device)
    if len(devices) > 1:
        raise InputError(f"The packages ask for different devices: {', '.join(devices)}.", "Give --device.")
    return next(iter(devices), None)
