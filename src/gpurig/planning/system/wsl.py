"""AMD under WSL2, where the HSA runtime needs a bridge to /dev/dxg. NVIDIA's is mapped in from Windows."""

from msgspec.structs import replace

from gpurig.catalog.amd_packages import WslBridge, amd_packages, wsl_bridge
from gpurig.model.findings import Finding
from gpurig.model.plan import Plan, Step
from gpurig.model.system_actions import SwapHsaRuntime, WriteFiles
from gpurig.model.versions import short, within
from gpurig.planning.shell import lower
from gpurig.planning.system import amd_sources, rocm
from gpurig.planning.system.site import Site
from gpurig.resolve.system import releases_here

_FINDS_BRIDGE_ITSELF = "7.13.."


def _release(site: Site) -> str | None:
    """The ROCm that will compute: the system's, or the one that matches a wheel's own."""
    wanted = site.wanted
    if not site.machine.wsl or wanted.vendor != "amd":
        return None
    if wanted.toolkit or not wanted.wheel_rocm:
        return wanted.toolkit
    known = (*(row.version for row in releases_here(site.machine)), *site.machine.rocm_versions)
    return next((each for each in reversed(known) if within(each, short(wanted.wheel_rocm))), wanted.wheel_rocm)


def _bridge(site: Site) -> WslBridge | None:
    release = _release(site)
    return wsl_bridge(release) if release and site.base and site.base.family == "ubuntu" else None


def before_rocm(site: Site) -> None:
    """The older bridge is a runtime of its own, and has to be there before ROCm pulls in the usual one."""
    release, bridge = _release(site), _bridge(site)
    if release and bridge is None:
        summary = f"gpurig knows no way to make ROCm {release} reach the GPU under WSL2 on this distribution."
        fix = "AMD serves Ubuntu 22.04 and 24.04 there, from ROCm 6.1."
        site.findings.append(Finding("container-lacks-gpu", "warning", summary, fix=fix))
    if not (release and bridge) or bridge.url:
        return
    amd_sources.add_rocm_repository(site, release)
    beside_driver = amd_sources.row_for(site, amd_packages().driver_repository, release)
    assert beside_driver, "every release with this bridge has one"
    row = replace(beside_driver, url=bridge.repository or beside_driver.url)
    values = amd_sources.spellings(site, release)
    amd_sources.add(site, row, "AMD's repository of the WSL2 runtime", "amdgpu", values | {"driver": values["rocm"]})
    summary = "Install AMD's HSA runtime for WSL2, in place of the usual one"
    site.install("toolkit", summary, [bridge.package], may_remove=("hsa-rocr*",))


def after_rocm(site: Site) -> None:
    release, bridge = _release(site), _bridge(site)
    if not (release and bridge):
        return
    if not site.wanted.toolkit and not within(release, _FINDS_BRIDGE_ITSELF):
        rocm.install(site, release)  # for its runtime, which the wheel will borrow
    if bridge.url:
        summary = "Install librocdxg, AMD's bridge to WSL2's GPU"
        site.install("toolkit", summary, [bridge.package], url=bridge.url, sha256=bridge.sha256)
        files = {"/etc/ld.so.conf.d/gpurig-rocdxg.conf": "/opt/rocm/lib"}
        site.add("toolkit", "Put it on the library path", WriteFiles(files=files, refresh="ldconfig"))


def runtime_swap(site: Site, plan: Plan) -> tuple[Step, ...]:
    """torch's wheels up to ROCm 7.2 bundle a runtime that looks only for /dev/kfd."""
    release = _release(site)
    has_torch = any(package.name == "torch" for package in plan.packages)
    if not (release and _bridge(site) and has_torch and site.wanted.wheel_rocm) or within(
        release, _FINDS_BRIDGE_ITSELF
    ):
        return ()
    library = f"{rocm.prefix_of(site, release)}/lib/libhsa-runtime64.so.1"
    action = SwapHsaRuntime(environment=plan.environment, library=library)
    summary = "Point torch at the system's HSA runtime, which reaches the GPU under WSL2"
    return (Step(purpose="configure", summary=summary, action=action, advice=lower(action).commands),)
