"""Lock a wheel step so that nothing beside the framework can swap its build, and unpack it."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec.structs import replace

from gpurig.catalog.known import matches
from gpurig.catalog.projects import family_of, projects
from gpurig.host.environment import Environment
from gpurig.host.folders import built_wheel
from gpurig.host.process import Result
from gpurig.installers.downloads import fetch, on_disk
from gpurig.installers.pylock import Resolution, lock_file, resolve
from gpurig.installers.uv import MissingPackageError, failure, uv
from gpurig.model.actions import InstallWheels, Locked
from gpurig.model.errors import NetworkError, StepError
from gpurig.model.sources import Sources, redact
from gpurig.model.specifiers import split
from gpurig.net.credentials import restore
from gpurig.net.http import FetchError, reachable


class IndexDownError(NetworkError):
    """The vendor's index does not answer. Another index may have a build that fits."""


def lock(action: InstallWheels, environment: Environment, sources: Sources) -> tuple[Locked, ...]:
    action = replace(action, builds=(*action.builds, *map(_built, action.built)))
    sources = replace(sources, find_links=(*sources.find_links, *action.find_links))
    installed = environment.distributions()
    index = action.vendor_index and replace(action.vendor_index, url=sources.mirrored(action.vendor_index.url))
    vendor_pins = _vendor_pins(action, sources) if index else []
    own = {split(pin)[0] for pin in (*action.builds, *vendor_pins)}
    rivals = {name for group in projects().rivals if own & set(group.split()) for name in group.split()} - own
    by_conda = [f"{found.name}=={found.version}" for found in installed if action.provided and found.is_from_conda]
    optional = list(action.optional)
    while True:
        wanted = Resolution(
            requirements=(*action.builds, *action.vendor_builds, *vendor_pins, *optional),
            further=action.further,
            constraints=(*action.constraints, *by_conda),
            excluded=(*action.provided, *sorted(rivals)),
            vendor_index=index,
            from_vendor=list(dict.fromkeys(split(pin)[0] for pin in vendor_pins)),
            installed={found.name: found.version for found in installed} | action.prefer,
        )
        try:
            return _as_allowed(resolve(wanted, action.platform, sources), action)
        except MissingPackageError as missing:
            if missing.name not in optional:
                raise
            optional.remove(missing.name)


def _built(key: str) -> str:
    if (wheel := built_wheel(key)) is None:
        raise StepError(f"The wheel of the build {key} is no longer in the cache.", "Run `gpurig install` again.")
    return f"{wheel.name.partition('-')[0]} @ {wheel.as_uri()}"


def _vendor_pins(action: InstallWheels, sources: Sources) -> list[str]:
    """What must come from the vendor's index: the builds, and the vendor's own packages that they pull in.

    The rest comes from the user's index. The vendors' copies of ordinary packages are stale, and a vendor's
    package name on PyPI may be a stranger's.
    """
    assert action.vendor_index
    url, names = sources.mirrored(action.vendor_index.url), [split(pin)[0] for pin in action.vendor_builds]
    page = url if action.vendor_index.flat else f"{url.rstrip('/')}/{names[0]}/"
    if not sources.offline and (reason := reachable(page, sources)):
        raise IndexDownError(f"{redact(url)} cannot be reached: {reason}.", "Name a mirror with --mirror SOURCE=URL.")
    if action.vendor_index.flat or "rocm" not in action.vendor_index.url:
        return list(action.vendor_builds)  # they depend on nothing that only their index has
    vendor_first = replace(sources, first_index=url, best_match=False)
    alone = resolve(Resolution(requirements=action.vendor_builds), action.platform, vendor_first)
    return [f"{file.name}=={file.version}" for file in alone if matches(file.name, projects().vendor_packages)]


def _as_allowed(locked: tuple[Locked, ...], action: InstallWheels) -> tuple[Locked, ...]:
    for file in unexpected(locked, action):
        if file.name not in _own(action):
            summary = f"The index serves a {file.filename} whose hash is not among those of the requirements file."
            raise NetworkError(summary, "Check the index, or add the file's hash.")
    return locked


def unexpected(locked: Iterable[Locked], action: InstallWheels) -> list[Locked]:
    """The files that are not the ones that the catalog judged, or that the user's hashes allow."""
    return [f for f in locked if f.name in action.hashes and f.sha256 and f.sha256 not in action.hashes[f.name]]


def _own(action: InstallWheels) -> set[str]:
    return {split(pin)[0] for pin in (*action.builds, *action.vendor_builds)}


def changes(locked: Iterable[Locked], environment: Environment, action: InstallWheels) -> list[Locked]:
    """The files that are not installed yet."""
    installed = {(found.name, found.version): found for found in environment.distributions()}

    def is_there(file: Locked) -> bool:
        found = installed.get((file.name, file.version))
        if found is None or file.name in action.reinstall:
            return False
        if file.name in _own(action) and not action.provided:
            return not found.is_from_conda and found.came_from(file.url if file.direct else None)
        return not file.direct or found.came_from(file.url)

    return [file for file in locked if not is_there(file)]


def displaced(new: Iterable[Locked], locked: Iterable[Locked], environment: Environment) -> list[Path]:
    """The files of the distributions that have to go: other versions, and rivals for the same files."""
    names, families = {file.name for file in new}, {family_of(file.name) for file in new}
    staying = {file.name for file in locked} - names
    going = [d for d in environment.distributions() if family_of(d.name) in families and d.name not in staying]
    return [path for found in going for path in found.files()]


def unpack(files: Sequence[Locked], environment: Environment, stage: Path, sources: Sources) -> None:
    """Download, check each hash, and lay the files out under `stage` as they would lie in the environment."""

    def install(sources: Sources, *, patient: bool) -> Result:
        listing = stage.parent / "pylock.toml"
        listing.touch(0o600)
        try:
            listing.write_text(lock_file(_nearest(file, sources) for file in files), encoding="utf-8")
            command: list[str | Path] = [
                "pip",
                "install",
                "--python",
                environment.python,
                "--prefix",
                stage,
                "-r",
                listing,
            ]
            return uv([*command, "--preview-features", "pylock"], sources, patient=patient)
        finally:
            listing.unlink(missing_ok=True)

    # uv's cache may have them all. If not, gpurig does the downloading, since uv starts a cut download again.
    remote = [
        file
        for file in files
        if file.sha256 and file.url.startswith("http") and not file.direct and not on_disk(file, sources)
    ]
    if not (remote and install(replace(sources, offline=True), patient=False).ok):
        try:
            fetch(remote, sources)
        except FetchError as error:
            if error.status not in (401, 403):  # else uv may hold a password that gpurig cannot read
                raise
        if not (result := install(sources, patient=True)).ok:
            raise failure(result, "install the packages")
    (stage / ".lock").unlink(missing_ok=True)


def _nearest(file: Locked, sources: Sources) -> Locked:
    copy = on_disk(file, sources)
    return replace(file, url=copy.absolute().as_uri() if copy else restore(sources.mirrored(file.url), sources))
