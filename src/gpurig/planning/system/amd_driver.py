"""The steps for amdgpu: what the kernel's own one lacks, or AMD's DKMS build of it."""

from fnmatch import fnmatchcase

from gpurig.catalog.amd_packages import amd_packages, line_of
from gpurig.catalog.distributions import distributions
from gpurig.catalog.systems import first_for
from gpurig.fit.driver import driver_findings
from gpurig.model.choice import Driver
from gpurig.model.wording import listed
from gpurig.planning.system import amd_sources, kernels
from gpurig.planning.system.site import Site
from gpurig.resolve.system import release_of


def install(site: Site) -> None:
    wanted = site.wanted
    if wanted.driver:
        _dkms(site, wanted.driver)
    elif wanted.inbox:
        _inbox(site)
    if wanted.verify and site.machine.owns_kernel:
        _apu_kernel(site)


def _inbox(site: Site) -> None:
    summary = "Install the firmware and modules that the kernel's own amdgpu needs"
    if site.base is None:
        site.by_hand("driver", summary, "Install your distribution's firmware package for amdgpu.")
        return
    row = site.distribution
    site.components(row.firmware_components)
    # Desktop kernels have no separate package of extra modules.
    extra = tuple(kernels.named(site, row.extra_modules, kernels.served(site)))
    for package in extra:
        site.install("driver", f"Install {package}, if this kernel has one", [], optional=(package,), at_boot=True)
    site.install("driver", summary, [row.amd_firmware], at_boot=True)


def _dkms(site: Site, driver: Driver) -> None:
    release, summary = release_of(driver), f"Install AMD's driver {driver.branch} (DKMS)"
    line = line_of(release.version)
    if not (driver.origin and line and amd_sources.add_driver_repository(site, release.version, driver.branch)):
        site.by_hand("driver", summary, "Move to a newer kernel, or install amdgpu-dkms from AMD's repository.")
        return
    row, also_from = site.distribution, site.epel()
    kernels.prepare_signing(site, "amdgpu", "dkms")
    remove_conflicts(site, line.driver)
    extra = kernels.named(site, row.extra_modules, kernels.served(site))
    # Every release has the same name, so one that is there already would pass for the one wanted.
    built = any("amdgpu" in kernel.modules for kernel in site.machine.kernels or ())
    version = "=newest" if built or line.driver in (site.machine.gpu_packages or ()) else ""
    site.install(
        "driver",
        summary,
        [*kernels.headers(site), line.driver + version],
        optional=(*extra, *kernels.series(site, row.future_headers)),
        also_from=also_from,
        at_boot=True,
    )
    kernels.confirm(site, "amdgpu")


def remove_conflicts(site: Site, driver_package: str) -> None:
    """amdgpu-pro, and the other era's DKMS package, own the same files. Forcing the overwrite breaks both."""
    conflicts, installed = amd_packages().conflicts, site.machine.gpu_packages or ()
    has_pro = any(name in installed for name in conflicts.pro_markers.split())
    has_other = any(name in installed for name in ("rock-dkms", "amdgpu-dkms") if name != driver_package)
    globs = [conflicts.pro] * has_pro + conflicts.dkms.split() * (has_pro or has_other)
    names = [name for name in installed if any(fnmatchcase(name, glob) for glob in globs)]
    # The driver's own packages are upgraded in place.
    if names := [name for name in names if not name.startswith(driver_package)]:
        summary = f"Remove {listed(names)}, whose files conflict with {driver_package}"
        site.remove("driver", summary, names, at_boot=True)


def _apu_kernel(site: Site) -> None:
    findings = [found for gpu in site.wanted.gpus if gpu.integrated for found in driver_findings(site.machine, gpu)]
    too_old = [found for found in findings if found.cause == "kernel-unsupported"]
    row = first_for(site.os, distributions().apu_kernel)
    if too_old and row:
        site.install("kernel", f"Install {row.package}, the kernel that AMD asks for", [row.package], at_boot=True)
    else:
        site.findings += too_old
