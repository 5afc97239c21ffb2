"""Find the wheel that an installer would take for `name==version`, on the user's own sources."""

from contextlib import suppress

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name, parse_sdist_filename, parse_wheel_filename
from packaging.version import Version

from gpurig.catalog.load import DATA, measured
from gpurig.catalog.projects import parent_of, projects
from gpurig.jobs.check.judge import Setting
from gpurig.jobs.check.tags import glibc_refusal, named_pythons, suits_platform, suits_python
from gpurig.model.errors import InputError, NetworkError, NothingFitsError
from gpurig.model.rows import IndexFile
from gpurig.model.sources import UPSTREAM, Sources
from gpurig.model.variants import local_variant
from gpurig.model.versions import build_number, number, short
from gpurig.model.wording import did_you_mean
from gpurig.net.http import local_path
from gpurig.net.simple import Link, flat_files, project_files

Listed = list[tuple[Version, Link]]


def parse_requirement(text: str) -> Requirement:
    try:
        wanted = Requirement(text)
    except InvalidRequirement:
        raise InputError(
            f"{text!r} is not a file, a folder, a URL or a requirement.", "A requirement looks like torch==2.7.1."
        ) from None
    name = canonicalize_name(wanted.name)
    wanted.name = next((key for key, row in projects().framework.items() if name in row.aliases), name)
    return wanted


def catalog_rows(name: str) -> tuple[IndexFile, ...]:
    return measured(name).files if name in _catalogued() else ()


def releases_matching(wanted: Requirement, sources: Sources) -> Listed:
    """Offline, the catalog's measured rows stand in for the index, as links with no address."""
    links = _links(wanted, sources)
    if sources.offline:
        rows = [row for row in catalog_rows(wanted.name) if row.needs]
        links += [Link(filename=row.filename, url="", requires_python=row.requires_python) for row in rows]
    files = [(found[1], link) for link in links if (found := release_of(link)) and found[0] == wanted.name]
    exact = any(clause.operator in ("==", "===") and "*" not in clause.version for clause in wanted.specifier)
    allowed = set(wanted.specifier.filter(version for version, link in files if exact or not link.yanked))
    if allowed:
        return [(version, link) for version, link in files if version in allowed and (exact or not link.yanked)]
    if sources.offline:
        raise NetworkError(f"{wanted} is in no local folder, nor measured in the catalog.", "Leave out --offline.")
    if not files:
        fix = did_you_mean(wanted.name, _catalogued()) or "Check the spelling and your index settings."
        raise InputError(f"There is no package named {wanted.name} on your indexes.", fix)
    newest = ", ".join(map(str, sorted({version for version, _ in files})[-5:]))
    raise NothingFitsError(f"No release matches {wanted}.", f"The newest are {newest}.")


def best_wheel(files: Listed, setting: Setting) -> Link | None:
    """As an installer chooses; where glibc rules out all, the newest, so that the check can say why."""
    machine = setting.machine
    own = [short(python.version) for python in machine.pythons or ()]

    def preference(pair: tuple[Version, Link]) -> tuple[object, ...]:
        version, link = pair
        pythons = named_pythons(link.filename)
        return (
            not glibc_refusal(link.filename, machine),
            version,
            "x86_64" in link.filename,  # where the CPU is unknown
            not any(python.endswith("t") for python in pythons),
            any(python in own for python in pythons),
            not link.filename.endswith("-any.whl"),
            [number(python) for python in pythons],
            build_number(link.filename),
            link.url.startswith("file:"),
        )

    usable = [
        (version, link)
        for version, link in files
        if suits_platform(link.filename, machine) and suits_python(link.filename, setting.python, link.requires_python)
    ]
    return max(usable, key=preference)[1] if usable else None


def release_of(link: Link) -> tuple[str, Version] | None:
    with suppress(ValueError):
        return parse_wheel_filename(link.filename)[:2]
    with suppress(ValueError):
        return parse_sdist_filename(link.filename)
    return None


def _catalogued() -> list[str]:
    return sorted(path.stem for path in (DATA / "pypi").glob("*.json"))


def _links(wanted: Requirement, sources: Sources) -> list[Link]:
    def usable(location: str | None) -> bool:
        path = local_path(location) if location else None
        return path.exists() if path else not sources.offline

    found = [link for location in sources.find_links if usable(location) for link in flat_files(location, sources)]
    from_indexes: list[Link] = []
    for index in () if sources.no_index else (*sources.extra_indexes, sources.index):
        if usable(index) and (sources.best_match or not from_indexes):
            from_indexes += project_files(index, wanted.name, sources)
    found += from_indexes
    # torch==2.7.1+cu126 names a build that is on PyTorch's own index, if the user's sources lack it.
    variant = local_variant(str(wanted.specifier))
    if variant and "torch" in (wanted.name, parent_of(wanted.name)) and not sources.no_index:
        vendor = sources.mirrored(f"{UPSTREAM['pytorch'][0]}/{variant}")
        releases = [release for link in found if (release := release_of(link))]
        if usable(vendor) and not any(name == wanted.name and each in wanted.specifier for name, each in releases):
            found += project_files(vendor, wanted.name, sources)
    return found
