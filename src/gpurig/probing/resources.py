"""The CPU, the memory and the disk, within the limits of our cgroup."""

import math
import os
import re
from collections.abc import Iterator

from gpurig.host.files import Files
from gpurig.model.machine import Cpu


def read_cpu(files: Files, arch: str | None) -> Cpu:
    # The kernel takes a while over each core's entry, and the first one is enough.
    info = files.text("/proc/cpuinfo", 16_384 if files.live else 2**22) or ""
    flags = re.search(r"(?m)^(?:flags|Features)\s*:(.*)", info)
    name = re.search(r"(?m)^model name\s*: *(\S.*)", info)
    cores = len(os.sched_getaffinity(0)) if files.live else len(re.findall(r"(?m)^processor\s*:", info))
    return Cpu(
        arch=arch,
        flags=tuple(flags[1].split()) if flags else None,
        name=" ".join(name[1].split()) if name else None,
        cores=min((cores, *_cpu_quotas(files))) or None,
    )


def memory_bytes(files: Files) -> int | None:
    total = re.search(r"(?m)^MemTotal:\s*(\d+) kB", files.text("/proc/meminfo") or "")
    if not total:
        return None
    limits = (
        files.text(f"{folder}/memory.max") or files.text(f"{folder}/memory.limit_in_bytes") or ""
        for folder in _cgroups(files, "memory")
    )
    return min((int(total[1]) * 1024, *(int(limit) for limit in limits if limit.isdecimal())))


def disk_free_bytes(files: Files) -> int | None:
    """In the working folder, where an environment goes by default, or in the image."""
    try:
        disk = os.statvfs("." if files.live else files.root)
    except OSError:
        return None
    return disk.f_bavail * disk.f_frsize


def _cpu_quotas(files: Files) -> Iterator[int]:
    for folder in _cgroups(files, "cpu"):
        version_one = (files.text(f"{folder}/cpu.cfs_{name}_us") or "" for name in ("quota", "period"))
        if found := re.fullmatch(r"([1-9]\d*) ([1-9]\d*)", files.text(f"{folder}/cpu.max") or " ".join(version_one)):
            yield math.ceil(int(found[1]) / int(found[2]))


def _cgroups(files: Files, controller: str) -> Iterator[str]:
    """Our cgroup's folder and its parents', since a limit on any of them binds."""
    for controllers, path in re.findall(r"(?m)^\d+:([^:]*):(/.*)", files.text("/proc/self/cgroup") or ""):
        if not controllers or controller in controllers.split(","):
            base = f"/sys/fs/cgroup/{controller}" if controllers else "/sys/fs/cgroup"
            parts = path.rstrip("/").split("/")
            yield from (base + "/".join(parts[:length]) for length in range(1, len(parts) + 1))
