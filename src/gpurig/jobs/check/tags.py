"""What a wheel's name promises: installers go by it, whatever the code inside could do."""

import re
from collections.abc import Iterator

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.tags import Tag
from packaging.utils import parse_wheel_filename

from gpurig.catalog.files import installable
from gpurig.model.findings import Finding
from gpurig.model.machine import Machine
from gpurig.model.needs import Needs
from gpurig.model.versions import number, older, short, within
from gpurig.model.wording import listed


def tags_of(filename: str) -> frozenset[Tag]:
    """None for anything but a well-named wheel."""
    try:
        return parse_wheel_filename(filename)[3]
    except ValueError:
        return frozenset()


def named_pythons(filename: str) -> list[str]:
    """The CPythons that the name singles out; "3.13t" is the free-threaded build."""
    found = [re.fullmatch(r"cp(\d)(\d+)(t?)[dmu]*", tag.abi) for tag in tags_of(filename)]
    return sorted({f"{match[1]}.{match[2]}{match[3]}" for match in found if match}, key=number)


def suits_python(filename: str, python: str | None, requires_python: str | None = None) -> bool:
    return python is None or (
        any(_loads_in(tag, python) for tag in tags_of(filename)) and _allows(requires_python, python)
    )


def suits_platform(filename: str, machine: Machine) -> bool:
    """The system, its kind of C library and the CPU; not glibc's version."""
    kinds = "musllinux" if machine.os.libc == "musl" else "manylinux"
    pattern = rf"any|(linux|{kinds}\w*?)_{re.escape(machine.cpu.arch or '') or '.*'}"
    return any(re.fullmatch(pattern, tag.platform) for tag in tags_of(filename))


def glibc_refusal(filename: str, machine: Machine) -> str | None:
    """The glibc that the name asks for, where the machine's is older."""
    named = installable(Needs(), filename).glibc if tags_of(filename) else None
    return named if named and machine.os.glibc and older(machine.os.glibc, named) else None


def name_findings(
    filename: str, needs: Needs, requires_python: str | None, machine: Machine, python: str | None
) -> Iterator[Finding]:
    if not tags_of(filename):
        if filename.endswith(".whl"):
            fix = "Give it back the name that it was built with."
            yield Finding("no-matching-wheel", "error", "Installers refuse it: that is not a wheel's name.", fix=fix)
        return
    if not suits_platform(filename, machine):
        platform = filename.removesuffix(".whl").rpartition("-")[2]
        summary = f"It is a wheel for {platform}; this machine runs Linux on {machine.cpu.arch or 'an unknown CPU'}."
        yield Finding("no-matching-wheel", "error", summary, fix="Get the wheel for this platform.")
    if named := glibc_refusal(filename, machine):
        summary = f"Its tag asks for glibc {named}; this machine has {machine.os.glibc}, so installers refuse it."
        yield Finding("glibc-too-old", "error", summary, fix="Take an older release.")
    claimed = named_pythons(filename)
    if needs.python and claimed and not any(within(each, needs.python) for each in claimed):
        summary = f"It was renamed: its name says Python {listed(claimed)}, but its code is for {needs.python}."
        yield Finding("python-abi-mismatch", "error", summary, fix="Get the wheel that was built for your Python.")
    elif not suits_python(filename, python, requires_python):
        wanted = requires_python if suits_python(filename, python) else listed(claimed, "or") or "of another version"
        summary = f"It is a wheel for Python {wanted}, not {python}."
        yield Finding("python-abi-mismatch", "error", summary, fix="Get the wheel that was built for your Python.")


def _loads_in(tag: Tag, python: str) -> bool:
    built = re.fullmatch(r"(cp|py)(\d)(\d*)", tag.interpreter)
    major, minor = number(python)[:2]
    if not built or int(built[2]) != major:
        return False
    if tag.abi != "none" and tag.abi.endswith("t") != python.endswith("t"):
        return False
    if built[1] == "py" or tag.abi.startswith("abi3"):
        return int(built[3] or 0) <= minor
    return built[3] == str(minor)


def _allows(requires_python: str | None, python: str) -> bool:
    """Where the patch level is not given, any will do."""
    versions = [short(python, 3)] if len(number(python)) > 2 else [f"{short(python)}.0", f"{short(python)}.99"]
    try:
        return any(version in SpecifierSet(requires_python or "") for version in versions)
    except InvalidSpecifier:
        return True  # installers ignore a malformed one
