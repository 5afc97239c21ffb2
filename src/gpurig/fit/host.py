"""The rules about the CPU, the C libraries and Python."""

from collections.abc import Iterator

from gpurig.model.findings import Finding
from gpurig.model.machine import Machine
from gpurig.model.needs import Needs
from gpurig.model.versions import older, short, within
from gpurig.model.wording import listed

# glibc's NEWS for 2.41: dlopen no longer makes the stack executable.
_GLIBC_REFUSES_EXECUTABLE_STACK = "2.41"
_CHOOSE = "`gpurig install` chooses a build that runs here."


def host_findings(needs: Needs, machine: Machine, python: str | None) -> Iterator[Finding]:
    yield from _cpu(needs, machine)
    yield from _glibc(needs, machine)
    for symbol, have, need in (
        ("GLIBCXX", machine.os.glibcxx, needs.glibcxx),
        ("CXXABI", machine.os.cxxabi, needs.cxxabi),
    ):
        if have and need and older(have, need):
            summary = f"It needs {symbol}_{need}; this machine's libstdc++ ends at {have}."
            yield Finding("libstdcxx-too-old", "error", summary, fix=_CHOOSE)
    if python and needs.python and not within(short(python), needs.python):
        built_for = listed((span.replace("..", " or later") for span in needs.python.split()), "or")
        summary = f"Its code is for Python {built_for}, not {short(python)}."
        yield Finding("python-abi-mismatch", "error", summary, fix="Use that Python; renaming a wheel never works.")


def _cpu(needs: Needs, machine: Machine) -> Iterator[Finding]:
    cpu = machine.cpu
    if needs.cpu_arch and cpu.arch and needs.cpu_arch != cpu.arch:
        summary = f"It is built for {needs.cpu_arch}; this machine is {cpu.arch}."
        yield Finding("no-matching-wheel", "error", summary, fix=f"Get the {cpu.arch} build.")
    elif cpu.flags is not None and (missing := [flag for flag in needs.cpu_flags or () if flag not in cpu.flags]):
        summary = f"It needs {listed(flag.upper() for flag in missing)}, which this CPU lacks."
        yield Finding("cpu-lacks-instructions", "error", summary, fix=_CHOOSE)


def _glibc(needs: Needs, machine: Machine) -> Iterator[Finding]:
    have = machine.os.glibc
    if needs.glibc and machine.os.libc == "musl":
        summary = f"It needs glibc {needs.glibc}; this machine has musl."
        yield Finding("no-matching-wheel", "error", summary, fix="Use a distribution or container image with glibc.")
    elif have and needs.glibc and older(have, needs.glibc):
        summary = f"It needs glibc {needs.glibc}; this machine has {have}."
        yield Finding("glibc-too-old", "error", summary, fix=f"{_CHOOSE} Never replace glibc by hand.")
    if have and needs.executable_stack and not older(have, _GLIBC_REFUSES_EXECUTABLE_STACK):
        summary = f"It asks for an executable stack, which glibc {have} refuses to load."
        yield Finding("executable-stack", "error", summary, fix="Use a newer release.")
