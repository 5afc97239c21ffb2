"""conda-forge through rattler: list a package's builds, solve for a platform, and unpack. No conda is needed."""

import asyncio
import os
import sys
from collections.abc import Coroutine, Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from gpurig.catalog.cpus import levels
from gpurig.host.folders import cache_folder
from gpurig.model.actions import InstallConda, Locked, Platform
from gpurig.model.errors import NetworkError, NothingFitsError, StepError
from gpurig.model.rows import CondaRecord
from gpurig.model.sources import Sources, redact
from gpurig.model.specifiers import split
from gpurig.net.conda_settings import channel_of

if TYPE_CHECKING:
    from rattler import Gateway, RepoDataRecord

T = TypeVar("T")
_SUBDIRS = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}
_FIX = "Check the network, or name a mirror with --mirror conda-forge=URL."


class ChannelDownError(NetworkError):
    """conda-forge does not answer."""


def listing(names: Sequence[str], arch: str, sources: Sources) -> list[CondaRecord]:
    return [
        CondaRecord(
            found.name.normalized, str(found.version), str(found.build), found.build_number, tuple(found.depends)
        )
        for found in _query(names, arch, sources)
    ]


def lock(action: InstallConda, prefix: Path, sources: Sources) -> tuple[Locked, ...]:
    """What the prefix has stays, at its present version where that still fits."""
    from rattler import PrefixRecord, solve
    from rattler.exceptions import SolverError

    present = [PrefixRecord.from_path(path) for path in sorted(prefix.glob("conda-meta/*.json"))]
    asked = {spec.split()[0] for spec in action.specs}
    kept = [record.name.normalized for record in _leaves(present) if record.name.normalized not in asked]
    channel, arch = channel_of(sources), action.platform.arch
    _query([action.specs[0].split()[0]], arch, sources)
    try:
        solved = _wait(
            solve(
                [channel],
                [*action.specs, *kept],
                gateway=_gateway(sources.offline),
                platforms=[_SUBDIRS.get(arch, "linux-64"), "noarch"],  # type: ignore[list-item]
                locked_packages=present,
                virtual_packages=_virtual_packages(action.platform),
                constraints=[" ".join(split(pin)[:2]).replace("dev", "") for pin in action.constraints],
            )
        )
    except SolverError as error:
        evidence = tuple(line.rstrip()[:200] for line in redact(str(error)).splitlines()[:12])
        summary = f"conda-forge cannot put {action.specs[-1]} together for this machine."
        raise NothingFitsError(summary, "Loosen the pins.", cause="package-conflict", evidence=evidence) from None
    return tuple(sorted(map(_locked, solved), key=lambda file: file.name))


def _leaves(records: Sequence["RepoDataRecord"]) -> list["RepoDataRecord"]:
    needed = {line.split()[0] for record in records for line in record.depends}
    return [record for record in records if record.name.normalized not in needed]


def _locked(record: "RepoDataRecord") -> Locked:
    return Locked(
        name=record.name.normalized,
        version=str(record.version),
        url=redact(str(record.url)),
        sha256=record.sha256.hex() if record.sha256 else None,
        size=record.size,
    )


def unpack(files: Sequence[Locked], arch: str, stage: Path, prefix: Path, sources: Sources) -> None:
    """Lay the packages out under `stage`, with their embedded paths set for `prefix`."""
    from rattler import Subdir, install

    listed = {record.file_name: record for record in _query([file.name for file in files], arch, sources)}
    for file in files:
        if file.filename not in listed or _locked(listed[file.filename]).sha256 != file.sha256:
            raise NetworkError(f"The channel no longer has {file.filename} as it was planned.", "Plan again.")
    unpacking = install(
        [listed[file.filename] for file in files],
        stage,
        cache_dir=cache_folder() / "conda" / "packages",
        platform=Subdir(_SUBDIRS.get(arch, "linux-64")),
        show_progress=sys.stderr.isatty(),
        alternative_target_prefix=prefix,
    )
    try:
        _wait(unpacking)
    except Exception as error:  # rattler has one exception class for every failure of an install
        said = redact(str(error))
        if "No space left" in said:
            raise StepError("The disk is full.", "Free some space.", cause="disk-full", evidence=(said,)) from None
        raise NetworkError("Could not fetch the packages from conda-forge.", _FIX, evidence=(said,)) from None


def _query(names: Iterable[str], arch: str, sources: Sources) -> list["RepoDataRecord"]:
    from rattler.exceptions import GatewayError

    channel, subdir = channel_of(sources), _SUBDIRS.get(arch, "linux-64")
    _require_answer(channel, sources)
    try:
        found = _wait(_gateway(sources.offline).query([channel], [subdir, "noarch"], list(names), recursive=False))  # type: ignore[list-item]
    except GatewayError as error:
        raise ChannelDownError(f"conda-forge cannot be read: {redact(str(error))}.", _FIX) from None
    return [record for records in found for record in records]


_answered: set[str] = set()


def _require_answer(channel: str, sources: Sources) -> None:
    """rattler waits minutes on a silent host, and its index is too large for a short limit on the whole request."""
    from rattler import Channel

    from gpurig.net.http import reachable

    if sources.offline or channel in _answered:
        return
    base = channel if "://" in channel else Channel(channel).base_url
    if reason := reachable(f"{base.rstrip('/')}/noarch/repodata.json", sources):
        raise ChannelDownError(f"conda-forge cannot be reached: {reason}.", _FIX)
    _answered.add(channel)
    if sources.certificates:
        os.environ.setdefault("SSL_CERT_FILE", sources.certificates)


@cache
def _gateway(offline: bool) -> "Gateway":
    from rattler import Gateway, SourceConfig

    config = SourceConfig(cache_action="force-cache-only" if offline else "cache-or-fetch")
    return Gateway(cache_dir=cache_folder() / "conda" / "repodata", default_config=config)


def _virtual_packages(platform: Platform) -> list[Any]:
    """Where the CPU is unknown, the baseline builds are the ones that surely run."""
    from rattler import BuildString, GenericVirtualPackage, PackageName, Version

    archspec = levels()[(platform.cpu_level or 1) - 1].archspec if platform.arch == "x86_64" else platform.arch
    wanted = [("__unix", "0", "0"), ("__linux", "4.18", "0"), ("__glibc", platform.glibc or "2.28", "0")]
    wanted += [("__archspec", "1", archspec), *([("__cuda", platform.cuda, "0")] if platform.cuda else [])]
    return [
        GenericVirtualPackage(PackageName(name), Version(version), BuildString(build))
        for name, version, build in wanted
    ]


def _wait(work: Coroutine[Any, Any, T]) -> T:
    """In a thread of its own where a loop already runs, as in Jupyter."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return asyncio.run(work)
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, work).result()
