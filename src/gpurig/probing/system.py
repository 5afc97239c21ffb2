"""The operating system: distribution, kernel, C libraries, and what it runs inside."""

import os
import re
from contextlib import suppress

from msgspec.structs import replace

from gpurig.host.files import Files, Miss
from gpurig.model.machine import Os
from gpurig.probing import os_release
from gpurig.probing.installed import bootable
from gpurig.probing.libraries import Libraries, cxx_versions

_SECURE_BOOT = "/sys/firmware/efi/efivars/SecureBoot-8be4df61-93ca-11d2-aa0d-00e098032b8c"
_CONTAINER_MARKS = ("/.dockerenv", "/run/.containerenv", "/.singularity.d", "/var/run/secrets/kubernetes.io")
_CONTAINER_CGROUP = re.compile(r"/(?:docker|kubepods|libpod|lxc|containerd|ecs|crio)[-/.]")


def read_os(files: Files, libraries: Libraries) -> Os:
    release = files.text("/etc/os-release") or files.text("/usr/lib/os-release") or ""
    glibc = _glibc(files, libraries)
    glibcxx, cxxabi = cxx_versions(libraries.content("libstdc++.so.6"))
    return replace(
        os_release.parse(release),
        kernel=_kernel(files),
        glibc=glibc,
        libc="glibc" if glibc else "musl" if files.glob("/lib/ld-musl-*") else None,
        glibcxx=glibcxx,
        cxxabi=cxxabi,
    )


def _glibc(files: Files, libraries: Libraries) -> str | None:
    if files.live:
        with suppress(ValueError, OSError):  # musl does not have this name
            if found := re.search(r"\d+\.\d+", os.confstr("CS_GNU_LIBC_VERSION") or ""):
                return found[0]
    # Not its symbol versions: a release that added no function has none of its own.
    banner = re.search(rb"GNU C Library [^\n\0]{0,200}version (\d+\.\d+)", libraries.content("libc.so.6"))
    return banner[1].decode() if banner else None


def runs_own_kernel(files: Files) -> bool:
    """Whether /proc describes this system. One mounted into an image, as for chroot, describes its host."""
    return files.live or (bool(files.exists("/proc/sys/kernel/osrelease")) and not files.locate("/proc").is_mount())


def _kernel(files: Files) -> str | None:
    """The running kernel; for an image, the newest that it can boot."""
    if files.live:
        return os.uname().release
    if runs_own_kernel(files):
        return files.text("/proc/sys/kernel/osrelease") or None
    return next(reversed(bootable(files)), None)


def is_wsl(files: Files, kernel: str | None) -> bool | None:
    if not runs_own_kernel(files):
        return None
    return "microsoft" in (kernel or "").lower() or bool(files.exists("/usr/lib/wsl/lib") and files.exists("/dev/dxg"))


def in_container(files: Files) -> bool | None:
    if not runs_own_kernel(files):
        return None  # an image exported from a container keeps its marks
    manager = files.text("/run/systemd/container") or files.variable("container")
    if (manager and manager != "wsl") or any(map(files.exists, _CONTAINER_MARKS)):
        return True
    if files.variable("KUBERNETES_SERVICE_HOST") or _CONTAINER_CGROUP.search(files.text("/proc/1/cgroup") or ""):
        return True
    # An overlay alone may be a live USB stick; one from an image store is a container.
    mounts = files.text("/proc/self/mounts") or ""
    return bool(re.search(r"(?m)^\S+ / overlay .*/(?:docker|containerd|containers)/", mounts))


def secure_boot(files: Files, *, owns_kernel: bool) -> bool | None:
    state = files.data(_SECURE_BOOT, 8)
    if state:
        return state[-1] == 1  # after four bytes of attributes
    if state is Miss.UNREADABLE or not owns_kernel:  # container runtimes mask /sys/firmware
        return None
    booted_by_bios = files.names("/sys/firmware") and files.exists("/sys/firmware/efi") is False
    return False if booted_by_bios or files.names("/sys/firmware/efi/efivars") else None
