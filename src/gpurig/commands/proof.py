"""Keep the last clean verification of an environment, so that repeating an install that changes nothing is quick.

It holds while the request, the machine, its boot, the variables and every file of the environment stay as they were.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from gpurig.core.actions import Configure, Verify
from gpurig.core.findings import DeviceResult, Finding
from gpurig.core.plan import Installation
from gpurig.host.files import Files
from gpurig.host.folders import resolve_path, state_folder
from gpurig.lazy import hashlib
from gpurig.prepare import planner

# A shell changes these by itself.
_SHELL_VARIABLES = ("_", "OLDPWD", "SHLVL")


class _Proof(Struct, frozen=True):
    conditions: str  # their hash
    time: str
    results: tuple[DeviceResult, ...]


def recall(proposal: planner.Proposal) -> Installation | None:
    """The earlier result, with a note that says so. None if anything has changed since."""
    try:
        proof = msgspec.json.decode(_locate(proposal.plan.environment).read_bytes(), type=_Proof)
        if not _is_repeatable(proposal) or proof.conditions != _hash_conditions(proposal):
            return None
    except (OSError, msgspec.DecodeError):
        return None
    summary = f"Nothing has changed since it was verified on {proof.time}, so these are that run's results."
    note = Finding("caveat", "note", summary, fix="`gpurig verify` computes again.")
    plan = replace(proposal.plan, findings=(*proposal.plan.findings, note))
    return Installation(**asdict(plan), results=proof.results)


def remember(result: Installation, proposal: planner.Proposal) -> None:
    """Keep a result whose verification gave no error or warning. Any other one voids what was kept."""
    is_clean = all(each.severity == "note" or each in proposal.plan.findings for each in result.findings)
    with suppress(OSError):
        forget(result.environment)
        if result.ok and result.results and is_clean and _is_repeatable(proposal):
            proof = _Proof(_hash_conditions(proposal), f"{datetime.now():%Y-%m-%d at %H:%M}", result.results)
            _locate(proposal.plan.environment).parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            _locate(proposal.plan.environment).write_bytes(msgspec.json.encode(proof))


def forget(environment: str | Path) -> None:
    """For when a later look finds a fault."""
    with suppress(OSError):
        _locate(environment).unlink()


def _is_repeatable(proposal: planner.Proposal) -> bool:
    """A URL or a folder may hold something else next time, and only Linux tells one boot from another."""
    request, requirements = proposal.inputs.request, proposal.inputs.requirements
    if request.upgrade or request.find_links or request.pip.projects or proposal.plan.builds:
        return False
    if any(step.root or step.action is None for step in proposal.plan.steps):
        return False
    is_named = not any("://" in text for text in (*request.specs, *requirements.constraints, *request.pip.overrides))
    return is_named and not any(each.wheel for each in requirements.frameworks) and bool(_read_boot())


def _hash_conditions(proposal: planner.Proposal) -> str:
    inputs, environment = proposal.inputs, proposal.workspace.environment
    conditions = (
        inputs.requirements,
        inputs.request.pip,
        [step.action for step in proposal.plan.steps if isinstance(step.action, Configure | Verify)],
        replace(inputs.machine, disk_free_bytes=None),
        _read_boot(),
        sorted((name, value) for name, value in os.environ.items() if name not in _SHELL_VARIABLES),
        [path.stat().st_mtime_ns for path in (environment.python, Path(__file__), *Path("/etc").glob("ld.so.cache"))],
    )
    stamps = msgspec.msgpack.encode(list(_stamp_files(os.fsencode(environment.path))))
    return hashlib.sha256(ascii(conditions).encode() + stamps).hexdigest()


def _stamp_files(folder: bytes) -> Iterator[tuple[bytes | int, ...]]:
    """Without bytecode, which any import writes. C headers are most of torch's files, so they are only listed."""
    folders = [folder]
    while folders:
        with os.scandir(folders.pop()) as entries:
            for entry in entries:
                if entry.name.endswith(b".h"):
                    yield entry.path, entry.inode()
                elif not entry.is_dir(follow_symlinks=False):
                    status = entry.stat(follow_symlinks=False)
                    yield entry.path, status.st_size, status.st_mtime_ns, status.st_mode
                elif entry.name != b"__pycache__":
                    folders.append(entry.path)


def _read_boot() -> str:
    return Files().text("/proc/sys/kernel/random/boot_id") or ""


def _locate(environment: str | Path) -> Path:
    return state_folder() / "verified" / hashlib.sha256(os.fsencode(resolve_path(environment))).hexdigest()[:16]
