"""The vendors' package repositories: for the right release, and with their keys."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from gpurig.catalog.systems import base_of
from gpurig.diagnose.doctor.patient import Patient
from gpurig.diagnose.doctor.problem import Problem
from gpurig.host.files import Files
from gpurig.model.machine import Os
from gpurig.model.versions import short

_VENDORS = re.compile(r"nvidia\.(?:com|cn)/compute/|repo\.radeon\.com|repo\.amd\.com")
_NAMED_SYSTEM = re.compile(r"/(ubuntu|debian|rhel|fedora)(\d+)\b")


class _Entry(NamedTuple):
    file: str
    url: str
    suite: str = ""
    key: str = ""


def check(patient: Patient) -> Iterator[Problem]:
    files = patient.files
    if files is None:
        return
    entries = [entry for entry in (*_apt(files), *_rpm(files)) if _VENDORS.search(entry.url)]
    alike = defaultdict(list)
    for entry in entries:
        alike[entry.url.rstrip("/"), entry.suite].append(entry)
        if entry.key.startswith("/") and any(files.exists(key) is False for key in re.split(r"[ ,]+", entry.key)):
            yield _wrong(f"The key of {entry.url} is missing.", [entry], f"Put the vendor's key at {entry.key}.")
        if other := _other_release(entry, patient.machine.os):
            yield _wrong(f"{entry.url} is set up for {other}.", [entry], "Name this system's own release there.")
    for (url, _), same in alike.items():
        if len({entry.key for entry in same}) > 1:
            yield _wrong(f"{url} is listed with different keys, which stops apt.", same, "Delete one of the entries.")


def _wrong(summary: str, entries: list[_Entry], fix: str) -> Problem:
    return Problem("repo-misconfigured", "warning", summary, tuple(entry.file for entry in entries), fix)


def _other_release(entry: _Entry, os: Os) -> str | None:
    """Only within one family: the vendors themselves send Debian to Ubuntu's packages, and Fedora to older ones."""
    base = base_of(os)
    if base is None or base.family == "fedora":
        return None
    own = base.version.replace(".", "") if base.family == "ubuntu" else short(base.version, 1)
    named = _NAMED_SYSTEM.search(entry.url)
    if named and named[1] == base.family and named[2] != own:
        return f"{named[1]}{named[2]}, and this system takes {base.family}{own}"
    # Up to ROCm 4, the one suite for every Ubuntu was "xenial".
    suite = base_of(Os(codename=entry.suite)) if entry.suite != "xenial" else None
    if suite and suite.family == base.family and suite.version != base.version:
        return f"{entry.suite} ({suite.version}), and this system takes {base.version}"
    return None


def _apt(files: Files) -> Iterator[_Entry]:
    for path in ("/etc/apt/sources.list", *files.glob("/etc/apt/sources.list.d/*.list")):
        for options, url, suite in re.findall(r"(?m)^[ \t]*deb +(\[.*?\] +)?(\S+) +(\S+)", files.text(path) or ""):
            yield _Entry(path, url, suite, "".join(re.findall(r"signed-by=([^\s\]]+)", options)[:1]))
    for path in files.glob("/etc/apt/sources.list.d/*.sources"):
        for stanza in re.split(r"\n\s*\n", files.text(path) or ""):
            fields = {name.lower(): value.strip() for name, value in re.findall(r"(?m)^([\w-]+):(.*)", stanza)}
            for url in fields.get("uris", "").split() if fields.get("enabled") != "no" else ():
                for suite in fields.get("suites", "").split():
                    yield _Entry(path, url, suite, fields.get("signed-by", ""))


def _rpm(files: Files) -> Iterator[_Entry]:
    for path in (*files.glob("/etc/yum.repos.d/*.repo"), *files.glob("/etc/zypp/repos.d/*.repo")):
        for section in re.split(r"(?m)^\[", files.text(path) or ""):
            if not re.search(r"(?m)^enabled *= *0", section):
                yield from (_Entry(path, url) for url in re.findall(r"(?m)^baseurl *= *(\S+)", section))
