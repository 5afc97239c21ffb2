"""The machine that compiles: what it has, and whether that is enough."""

import platform
import shutil
from collections.abc import Iterator, Sequence

from gpurig.catalog.cpus import level_of, levels
from gpurig.host.files import Files
from gpurig.host.folders import cache_folder
from gpurig.model.build import Build
from gpurig.model.errors import InputError, StepError
from gpurig.model.findings import Finding
from gpurig.model.machine import Machine, Os
from gpurig.model.versions import older
from gpurig.model.wording import size
from gpurig.probing.resources import memory_bytes, read_cpu


def this_machine() -> Machine:
    """Its cores and memory are those that our cgroup allows."""
    files = Files(None)
    glibc = platform.libc_ver()[1] or None
    return Machine(os=Os(glibc=glibc), cpu=read_cpu(files, platform.machine()), memory_bytes=memory_bytes(files))


def check_resources(builds: Sequence[Build], target: Machine, host: Machine, started: set[str]) -> Iterator[Finding]:
    """Raises for what would end a build, and gives warnings. `started` are the keys of those that hold disk already."""
    if host.cpu.arch != "x86_64" or not host.os.glibc:
        raise InputError("Builds need an x86_64 machine with glibc.", "Run `gpurig build --machine FILE` on one.")
    for build in builds:
        _must_reach_target(build, target, host)
        if host.memory_bytes and host.memory_bytes < build.estimate.job_bytes:
            need, have = size(build.estimate.job_bytes), size(host.memory_bytes)
            summary = f"One compile job of {build.title} takes up to {need}, and there is {have}."
            fix = "Add swap, or run `gpurig build --machine FILE` on a larger machine."
            if host.memory_bytes < build.estimate.job_bytes / 2:
                raise StepError(summary, fix, cause="build-out-of-memory")
            yield Finding("build-out-of-memory", "warning", summary, fix=fix)
    # Each build's folder is emptied before the next starts.
    _disk_must_hold(max((build.estimate.disk_bytes for build in builds if build.key not in started), default=0))


def _disk_must_hold(need: int) -> None:
    folder = cache_folder()
    free = shutil.disk_usage(next(each for each in (folder, *folder.parents) if each.exists())).free
    if free < need:
        raise StepError(
            f"Compiling needs about {size(need)} in {folder}, and {size(free)} is free.",
            "Free some space, or set GPURIG_CACHE_DIR to a folder on a larger disk.",
            cause="disk-full",
        )


def _must_reach_target(build: Build, target: Machine, host: Machine) -> None:
    if build.glibc is None and target.os.glibc and older(target.os.glibc, host.os.glibc or ""):
        raise InputError(
            f"{build.title} is compiled against this system's glibc {host.os.glibc}, and the target has {target.os.glibc}.",
            "Build on the target's distribution, for example in a container.",
            cause="glibc-too-old",
        )
    wanted = next((level.level for level in levels() if level.march == build.march), 1)
    # A framework's build runs the generators that it has just compiled.
    if not build.torch and host.cpu.flags and level_of(host.cpu.flags).level < wanted:
        raise InputError(
            f"{build.title} is to be compiled for {build.march}, which this CPU cannot run.",
            "Build on a CPU that is at least as new as the target's, or drop the CPU's flags from the machine file.",
            cause="cpu-lacks-instructions",
        )
