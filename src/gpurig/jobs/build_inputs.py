"""What the pure core has to be told about builds: the sources that the user names, and what the indexes have."""

import re
from collections.abc import Iterator
from contextlib import suppress

from msgspec.structs import replace

from gpurig.building.identity import extends_torch, identify
from gpurig.building.prefixes import Say
from gpurig.catalog.files import installable, pythons_of
from gpurig.catalog.projects import framework_of, parent_of, projects
from gpurig.catalog.recipes import Subject, settings
from gpurig.catalog.recipes_tools import is_extension
from gpurig.model.build import Source
from gpurig.model.environment import canonical
from gpurig.model.errors import GpurigError, InputError, NetworkError, NothingFitsError
from gpurig.model.offer import Extension, ExtensionWheel
from gpurig.model.request import Request
from gpurig.model.sources import Sources, redact
from gpurig.model.specifiers import admits, split
from gpurig.net.credentials import withhold
from gpurig.net.simple import Link
from gpurig.resolve.question import Question

_ADDRESSED = re.compile(r"(?:([\w.-]+)\s*@\s*)?([a-z+]+://\S+)")
_NAMED = re.compile(r"([A-Za-z0-9][\w.-]*)=(.+)")
_MOST_WHEELS_READ = 12


def with_sources(request: Request, sources: Sources, say: Say, *, every: bool = False) -> Request:
    """Read each --source, and each spec that is the address of something to compile: with `every`, all of them."""
    found, specs = dict(request.build.sources), []
    for spec in request.specs:
        address = _ADDRESSED.fullmatch(spec)
        if address and ".whl" not in address[2] and (every or _is_compiled(address[1], address[2], sources, say)):
            name, source = identify(address[2], sources, say)
            spec = canonical(address[1] or name)
            found[framework_of(spec) or spec] = source
        specs.append(spec)
    names = [framework_of(name) or name for name, _, _ in map(split, specs)]
    for location in request.build.locations:
        given = _NAMED.fullmatch(location)
        name, source = identify(given[2] if given else location, sources, say)
        name = canonical(given[1]) if given else names[0] if len(names) == 1 else name
        if (name := framework_of(name) or name) not in (*names, "rocblas"):
            fix = "Name that package too, or write --source NAME=PLACE."
            raise InputError(f"--source {redact(location)} is for {name}, which was not asked for.", fix)
        found[name] = source
    pins = [pin for name, source in found.items() for pin in _pin(name, source, specs)]
    wanted = tuple(dict.fromkeys((*request.build.wanted, *found, *(names if every else ()))))
    return replace(
        request, specs=(*specs, *pins), build=replace(request.build, locations=(), sources=found, wanted=wanted)
    )


def _is_compiled(name: str | None, address: str, sources: Sources, say: Say) -> bool:
    """Any other project is left to uv, and so is one that cannot be read."""
    name = canonical(name or "")
    if is_extension(name) or framework_of(name) or parent_of(name):
        return True
    with suppress(GpurigError, OSError):
        return extends_torch(address, sources, say)
    return False


def _pin(name: str, source: Source, specs: list[str]) -> Iterator[str]:
    """A framework's recipe depends on its release, which is the source's."""
    asked = [
        specifier for each, specifier, _ in map(split, specs) if (framework_of(each) or each) == name and specifier
    ]
    if source.version and not all(admits(re.sub(r"\+[\w.]+", "", specifier), source.version) for specifier in asked):
        raise InputError(f"{source.location} is {name} {source.version}, not {asked[0]}.", "Leave out the version.")
    if name in projects().framework:
        if not (source.version or asked):
            raise InputError(f"{source.location} does not say which {name} it is.", f"Name it, as in {name}==X.Y.Z.")
        yield from [f"{name}=={source.version}"] if source.version else ()


def with_extensions(question: Question, sources: Sources, *, must_know: bool) -> Question:
    """Without `must_know`, a plan bears an index that does not answer."""
    options, found = question.request.build, {}
    sources = replace(sources, find_links=(*sources.find_links, *question.request.find_links))
    for wish in question.wishes.frameworks:
        for name, specifier in wish.extensions.items():
            if name in options.sources:
                continue
            # The index's project of that name may be a stranger's, as apex is.
            own_git = bool(settings(Subject(name=name, device="cuda")).git)
            try:
                found[name] = _listed(
                    name + specifier, replace(sources, no_index=sources.no_index or own_git), name in options.wanted
                )
            except (NetworkError, InputError, NothingFitsError) as error:
                if not own_git and (must_know or not isinstance(error, NetworkError)):
                    raise
    return replace(question, extensions=found)


def _listed(requirement: str, sources: Sources, must_compile: bool) -> Extension:
    from gpurig.jobs.check.index import parse_requirement, releases_matching

    files = sorted(releases_matching(parse_requirement(requirement), sources), key=lambda pair: pair[0], reverse=True)
    archives = [(version, link) for version, link in files if not link.filename.endswith(".whl")]
    wheels = [link for _, link in files if link.url and link.filename.endswith("x86_64.whl") and not must_compile]
    source = _archive(archives[0][1], str(archives[0][0]), sources) if archives else None
    return Extension(source, tuple(wheel for link in wheels[:_MOST_WHEELS_READ] for wheel in _read(link, sources)))


def _archive(link: Link, version: str, sources: Sources) -> Source:
    from gpurig.building.sources import archive_of
    from gpurig.net.download import file_sha256

    sha256 = link.sha256 or file_sha256(archive_of(link.url, None, sources))
    return Source(kind="archive", location=withhold(link.url, sources), digest=sha256, version=version)


def _read(link: Link, sources: Sources) -> Iterator[ExtensionWheel]:
    from gpurig.jobs.check.targets import needs_of

    with suppress(GpurigError):  # a wheel that cannot be read does not match
        needs = needs_of(link.url + (f"#sha256={link.sha256}" if link.sha256 else ""), sources)
        requirement = f"{link.filename.partition('-')[0]} @ {withhold(link.url, sources)}"
        yield ExtensionWheel(requirement, pythons_of(link.filename), installable(needs, link.filename))
