"""Check one file, named by its place or by its release."""

from msgspec.structs import replace
from packaging.requirements import Requirement

from gpurig.binary.metadata import Package
from gpurig.binary.targets import kpack_targets
from gpurig.fit.verdict import add_up, doubt
from gpurig.jobs.check.index import best_wheel, catalog_rows, releases_matching
from gpurig.jobs.check.judge import Checked, Setting, judge
from gpurig.jobs.check.read import CONDA_SUFFIXES, Say, read_link
from gpurig.jobs.check.tags import named_pythons, suits_platform
from gpurig.model.errors import InputError
from gpurig.model.findings import Finding
from gpurig.model.sources import Sources
from gpurig.model.versions import number
from gpurig.model.wording import listed
from gpurig.net.http import local_path
from gpurig.net.simple import Link, link_to

PACKAGE_SUFFIXES = (".whl", *CONDA_SUFFIXES)


def check_link(link: Link, setting: Setting, sources: Sources, say: Say, *, on_index: bool = False) -> Checked:
    if link.filename.endswith((".tar.gz", ".tgz")):
        raise InputError(f"{link.filename} is a source archive: it has no binaries to read.", "Check a wheel of it.")
    package = _with_kpacks(read_link(link, sources, say, thorough=setting.thorough), link)
    rows = [row for row in catalog_rows(package.name) if row.filename == link.filename]
    same = any(row.sha256 == link.sha256 if link.sha256 else row.size == package.size for row in rows)
    return judge(link.filename, package, setting, official=same or (on_index and not rows))


def _with_kpacks(package: Package, link: Link) -> Package:
    """A library's GPU code may lie in archives beside it."""
    path = local_path(link.url)
    if path is None or not package.kpacks or link.filename.endswith(PACKAGE_SUFFIXES):
        return package
    folders = [(path.parent / pattern).parent for pattern in package.kpacks]
    archives = [file.name for folder in folders for file in folder.glob("*.kpack")]
    return replace(package, needs=replace(package.needs, gfx=kpack_targets(archives, package.kpacks)))


def check_release(wanted: Requirement, setting: Setting, sources: Sources, say: Say) -> Checked:
    files = releases_matching(wanted, sources)
    link = best_wheel(files, setting)
    if link and link.url:
        flat = any(link.url.startswith(link_to(location).url) for location in sources.find_links)
        return check_link(link, setting, sources, say, on_index=not flat)
    for row in catalog_rows(wanted.name):
        if link and row.filename == link.filename and row.needs:
            say(f"Offline: using what the catalog measured of {row.filename}")
            package = Package(name=wanted.name, version=row.version, needs=row.needs)
            return judge(row.filename, package, setting, official=True)
    result = add_up([_no_wheel(wanted, [link.filename for _, link in files], setting, sources)])
    return Checked(target=str(wanted), verdict=result.verdict, findings=result.findings)


def _no_wheel(wanted: Requirement, names: list[str], setting: Setting, sources: Sources) -> Finding:
    if sources.offline:
        summary = f"No wheel of {wanted} for this Python and CPU is at hand, nor measured in the catalog."
        return replace(doubt(summary), fix="Leave out --offline.")
    if not any(name.endswith(".whl") for name in names):
        return doubt(f"{wanted} has only source archives, so what it needs depends on how it is built.")
    pythons = {python for name in names if suits_platform(name, setting.machine) for python in named_pythons(name)}
    python = f"Python {setting.python} on " if setting.python else ""
    summary = f"{wanted} has no wheel for {python}{setting.machine.cpu.arch or 'this'} Linux."
    fix = f"It has wheels for Python {listed(sorted(pythons, key=number))}." if pythons else "Try another release."
    return Finding("no-matching-wheel", "error", summary, fix=fix)
