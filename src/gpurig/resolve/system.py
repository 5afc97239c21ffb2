"""Which driver and which system ROCm a build would take on this machine."""

from collections.abc import Sequence

from msgspec import Struct

from gpurig.catalog.systems import base_of, nvidia_branches, rocm_releases
from gpurig.fit.driver import driver_findings, supports
from gpurig.fit.verdict import doubt
from gpurig.model.choice import Driver
from gpurig.model.findings import Finding, errors
from gpurig.model.machine import Gpu, Machine
from gpurig.model.versions import number, older, short, within


class SystemRocm(Struct, frozen=True):
    install: str | None = None
    problem: Finding | None = None


def driver_faults(machine: Machine, gpus: Sequence[Gpu]) -> list[Finding]:
    return errors(finding for gpu in gpus for finding in driver_findings(machine, gpu))


def nvidia_driver(machine: Machine, gpus: Sequence[Gpu], at_least: str | None) -> Driver | None:
    """The best branch for these GPUs; it keeps the other cards too where one can."""
    for cards in (machine.compute_gpus("nvidia"), gpus):
        for branch, origin in nvidia_branches(machine.os):
            for module in branch.modules:
                driver = Driver(vendor="nvidia", branch=branch.branch, module=module, origin=origin)
                new_enough = not (at_least and older(driver.branch, at_least))
                if new_enough and not any(supports(card, driver.loaded) for card in (*cards, *gpus)):
                    return driver
    return None


def amd_driver(machine: Machine, gpus: Sequence[Gpu], rocm: str | None) -> Driver | None:
    """The DKMS driver that goes with this ROCm, else the newest for the distribution. Never for an APU."""
    if all(gpu.integrated for gpu in gpus):
        return None
    base = base_of(machine.os)
    here = [row for row in rocm_releases() if base and row.exists_for(base)]
    rows = [row for row in here if rocm and within(row.version, short(rocm))] or here or rocm_releases()
    return Driver(vendor="amd", branch=rows[-1].driver, module="dkms", origin="amd" if here else None)


def system_rocm(machine: Machine, span: str) -> SystemRocm:
    if any(within(version, span) for version in machine.rocm_versions):
        return SystemRocm()
    base, os = base_of(machine.os), machine.os
    rows = [row for row in rocm_releases() if within(row.version, span)]
    here = [row for row in rows if base is None or row.exists_for(base)]
    system = f"{os.id} {os.version or ''}".strip()
    if not here:
        summary = f"It needs ROCm {span} on the system, and AMD has none for {system}."
        return SystemRocm(problem=Finding("toolkit-not-found", "error", summary))
    unknown = doubt(f"It needs ROCm {span} on the system, which AMD does not package for {system}.")
    return SystemRocm(here[-1].version, unknown if base is None and os.id else None)


def is_downgrade(machine: Machine, driver: Driver | None) -> bool:
    have = machine.nvidia_version
    return bool(driver and have and driver.vendor == "nvidia" and int(driver.branch) + 5 <= number(have)[0])
