"""The steps that put NVIDIA's kernel driver in place."""

from gpurig.catalog.nvidia_packages import CUDA_REPOSITORIES, FOLDER_OF_ARCH, DriverPackages, nvidia_packages
from gpurig.catalog.systems import first_for
from gpurig.model.choice import Driver
from gpurig.model.system_actions import EnableStream, LockVersions, RunUninstaller, WriteFiles
from gpurig.model.versions import short, within
from gpurig.planning.system import kernels
from gpurig.planning.system.site import Site

_NO_NOUVEAU = "# Written by gpurig, so that nvidia can bind the card.\nblacklist nouveau\noptions nouveau modeset=0"


def recipe(site: Site, driver: Driver) -> DriverPackages | None:
    rows = (
        row
        for row in nvidia_packages().driver
        if row.origin == driver.origin and within(driver.branch, row.branches) and row.module in (None, driver.module)
    )
    return first_for(site.os, rows) if site.arch in FOLDER_OF_ARCH else None


def install(site: Site, driver: Driver) -> None:
    title, row = f"NVIDIA's driver {driver.branch} ({driver.module} module)", recipe(site, driver)
    if row is None:
        advice = f"Install the {driver.branch} branch with the {driver.module} module from your distribution or NVIDIA."
        site.by_hand("driver", f"Install {title}", advice)
        return

    def names(template: str) -> list[str]:
        return site.filled(template, branch=driver.branch, open="-open" * (driver.module == "open")).split()

    also_from = _sources(site, driver, row)
    kernels.prepare_signing(site, "nvidia", row.builder)
    _hold_by_stream(site, driver, row)
    _clear_the_way(site, driver, names(row.packages))
    _hold_by_pin(site, driver, row)
    headers = [] if row.builder == "signed" else kernels.headers(site)
    future = kernels.series(site, site.distribution.future_headers)
    fields = {"may_remove": tuple(nvidia_packages().family.owned.split()), "also_from": also_from, "at_boot": True}
    summary = f"Install {title}, in place of any of NVIDIA's packages that it conflicts with"
    if row.prebuilt:
        prebuilt, built = names(row.prebuilt)[0], (*names(row.module_package), *headers)
        signed = (*kernels.named(site, prebuilt + "{kernel}", kernels.served(site)),)
        choices = ((*signed, *kernels.series(site, prebuilt + "{series}")), (*built, *future), built)
        site.install("driver", summary, names(row.packages), one_of=choices, **fields)
    else:
        site.install("driver", summary, [*headers, *names(row.packages)], optional=tuple(future), **fields)
    kernels.confirm(site, "nvidia", "" if row.rolling else driver.branch)
    block_nouveau(site)
    if row.rolling:
        summary = "These packages follow NVIDIA's current branch, which may be a later one, and cannot be held."
        site.note("wrong-driver", summary, "Before upgrading the distribution, check that the card is still supported.")


def block_nouveau(site: Site) -> None:
    """After the module is confirmed: with neither driver, the next boot would have no display."""
    files = {"/etc/modprobe.d/gpurig-nouveau.conf": _NO_NOUVEAU}
    action = WriteFiles(files=files, refresh="initramfs", kernels=kernels.served(site), at_boot=True)
    site.add("driver", "Block nouveau, and rebuild the initramfs", action)


def cuda_repository(site: Site, *, for_driver: bool) -> bool:
    """Whether there is one. For a toolkit alone it ranks low, so that it never replaces the distribution's driver."""
    row = first_for(site.os, nvidia_packages().repository)
    if row is None or site.arch not in FOLDER_OF_ARCH:
        return False
    url = f"{CUDA_REPOSITORIES}/{row.distro}/{FOLDER_OF_ARCH[site.arch]}"
    pin = "release l=NVIDIA CUDA" if site.distribution.manager == "apt" else ""
    site.components(row.components)
    site.repository("NVIDIA's repository", name="cuda", url=url, key=f"{url}/{row.key}", pin=pin, preferred=for_driver)
    return True


def _sources(site: Site, driver: Driver, row: DriverPackages) -> tuple[str, ...]:
    site.components(row.components)
    if driver.origin == "distribution":
        return ()
    if own := first_for(site.os, nvidia_packages().driver_repository):
        if own.key_package:
            site.install("repository", "Install the distribution's copy of the repository's key", [own.key_package])
        title = "RPM Fusion's NVIDIA repository" if driver.origin == "rpmfusion" else "NVIDIA's driver repository"
        site.repository(title, name=own.name, url=site.filled(own.url), key=site.filled(own.key))
    else:
        cuda_repository(site, for_driver=True)
    return site.epel()


def _clear_the_way(site: Site, driver: Driver, successors: list[str]) -> None:
    """The module and the libraries must be of one release, so what is left of another goes first."""
    machine = site.machine
    if machine.nvidia_runfile:
        action = RunUninstaller(command=("/usr/bin/nvidia-uninstall", "--silent"), at_boot=True)
        site.add("driver", "Remove the driver that NVIDIA's .run installer left", action, "impossible")
    old = short(machine.nvidia_installed or machine.nvidia_version or driver.branch, 1)
    if old != driver.branch:
        names = nvidia_packages().family.owned.split()
        summary = f"Remove the packages of driver {old}"
        site.remove("driver", summary, names, branch=old, successors=tuple(successors[:1]), at_boot=True)


def _hold_by_stream(site: Site, driver: Driver, row: DriverPackages) -> None:
    summary = f"Hold the driver to branch {driver.branch}"
    if row.stream:
        site.add(
            "driver", summary, EnableStream(module="nvidia-driver", stream=row.stream.format(branch=driver.branch))
        )


def _hold_by_pin(site: Site, driver: Driver, row: DriverPackages) -> None:
    """Later branches are barred, and no package is frozen: the branch's own security updates still arrive."""
    summary = f"Hold the driver to branch {driver.branch}"
    if row.lock:
        site.install("driver", "Install dnf's versionlock", [row.lock])
        site.add("driver", summary, LockVersions(pattern=f"*nvidia*-{driver.branch}.*"))
    elif site.distribution.manager == "apt":
        family = nvidia_packages().family
        text = f"Explanation: Written by gpurig. Delete this file to leave branch {driver.branch} of the driver.\n"
        if driver.origin == "distribution":
            text += f"Package: {family.shared}\nPin: release o={row.family.title()}\nPin-Priority: 500\n\n"
        text += f"Package: {family.owned}\nPin: version /{later_branches(driver.branch)}/\nPin-Priority: -1"
        site.add("driver", summary, WriteFiles(files={"/etc/apt/preferences.d/gpurig-nvidia-branch": text}))


def later_branches(branch: str) -> str:
    """A regular expression for their versions. Branches are numbered in fives, so 474 still belongs to 470."""
    hundreds, tens, units = map(int, str(int(branch) + 5))
    spans = (
        f"{hundreds}{tens}[{units}-9]",
        f"{hundreds}[{tens + 1}-9][0-9]" * (tens < 9),
        f"[{hundreds + 1}-9][0-9][0-9]",
    )
    return f"^({'|'.join(filter(None, spans))})[.]"
