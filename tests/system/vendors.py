"""Loopback copies of NVIDIA's, AMD's and four distributions' repositories, in the real layouts, with stand-ins."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.system.signing import Key
from tests.system.stand_ins import Package, dkms_package, headers, module_file

KERNELS = {
    "zorin": "5.15.0-91-generic",
    "debian": "6.1.0-28-amd64",
    "rocky": "5.14.0-427.el9.x86_64",
    "leap": "6.4.0-150600.23.25-default",
}
OLDER_KERNEL = "5.15.0-88-generic"
_STREAM = """\
---
document: modulemd
version: 2
data:
  name: nvidia-driver
  stream: {branch}-open
  version: 1
  context: c0ffee42
  arch: x86_64
  summary: stand-in
  description: stand-in
  license: {{module: [MIT]}}
  artifacts: {{rpms: [nvidia-open-0:{version}-1.x86_64, kmod-nvidia-open-dkms-0:{version}-1.x86_64]}}
...
"""
_VERSIONS = ("580.95.05", "595.58.03")


def _rocm(version: str, beside: str = "") -> list[Package]:
    files: dict[str, str | bytes] = {f"/opt/rocm-{version}/.info/version": version}
    return [
        Package(f"rocm{beside}", f"{version}.1", needs=f"rocm-core{beside}"),
        Package(f"rocm-core{beside}", f"{version}.1", files=files),
        Package(f"miopen-hip-gfx1030kdb{beside}"),
    ]


def _in_step() -> list[Package]:
    """As with glibc: the headers need the newest library, and the installed locales must then follow it."""
    pairs = ((Package("libc", each), Package("libc-locales", each, needs=f"libc={each}")) for each in ("1", "2"))
    return [*(package for pair in pairs for package in pair), Package("libc-headers", "2", needs="libc=2")]


def publish_apt(top: Path, work: Path, key: Key) -> None:
    def debs(*packages: Package) -> list[Path]:
        return [package.deb(work) for package in packages]

    jammy, bookworm = KERNELS["zorin"], KERNELS["debian"]
    prebuilt = {f"/usr/lib/modules/{jammy}/kernel/nvidia-580/nvidia.ko": module_file(work, _VERSIONS[0])}
    main = debs(
        *(headers(f"linux-headers-{kernel}", kernel) for kernel in (jammy, OLDER_KERNEL)),
        *map(Package, ("linux-headers-generic", f"linux-modules-extra-{jammy}", "libstdc++-12-dev", "mokutil")),
        *map(Package, ("shim-signed", "libatomic1", "libquadmath0")),
        Package("linux-oem-24.04c", needs="linux-image-6.14.0-1-oem"),
        Package("linux-image-6.14.0-1-oem"),
        *_in_step(),
        Package("desktop-thing"),
        Package("uses-rocm", needs="rocm-core"),
        Package("amdgpu-pro", needs="amdgpu-pro-core"),
        Package("amdgpu-pro-core", files={"/usr/src/amdgpu-6.12.12/dkms.conf": "the same path as amdgpu-dkms has"}),
    )
    restricted = debs(
        Package(
            "nvidia-driver-580-open",
            _VERSIONS[0],
            needs="nvidia-dkms-580-open nvidia-modprobe",
            conflicts="desktop-thing",
        ),
        dkms_package(work, "nvidia-dkms-580-open", "nvidia", _VERSIONS[0]),
        Package(f"linux-modules-nvidia-580-open-{jammy}", files=prebuilt),
        Package("linux-modules-nvidia-580-open-generic", provides="nvidia-dkms-580-open"),
        Package("nvidia-driver-470", "470.256.02", needs="libnvidia-compute-470"),
        Package("nvidia-modprobe", "595.58.03"),
        Package("libnvidia-compute-470", "470.256.02", files={"/usr/lib/libnvidia-ml.so.470.256.02": ""}),
    )
    components = {"main": main, "restricted": restricted, "universe": [], "multiverse": []}
    key.apt_repository(top / "zorin", "jammy", components, Origin="Ubuntu")
    components = {"main": debs(headers(f"linux-headers-{bookworm}", bookworm), Package("mokutil", "2")), "contrib": []}
    key.apt_repository(top / "debian", "bookworm", components, Origin="Debian")

    cuda = top / "nvidia/compute/cuda/repos/debian12/x86_64"
    drivers = debs(
        *(Package("nvidia-open", each, needs=f"nvidia-kernel-open-dkms={each}") for each in _VERSIONS),
        *(dkms_package(work, "nvidia-kernel-open-dkms", "nvidia", each) for each in _VERSIONS),
        *map(Package, ("cuda-toolkit-13-0", "cuda-toolkit-12-9", "nvidia-container-toolkit")),
        *(
            Package(f"libcudnn9{kind}-cuda-12", version)
            for kind in ("", "-dev", "-headers")
            for version in ("9.10.2.21", "9.14.0.64")
        ),
    )
    key.apt_repository(cuda, "/", {"main": drivers}, Origin="NVIDIA", Label="NVIDIA CUDA")
    (cuda / "3bf863cc.pub").write_bytes(key.armoured)

    for folder, packages in {
        "rocm/apt/6.4.2": _rocm("6.4.2"),
        "rocm/apt/6.2.4": _rocm("6.2.4", "6.2.4"),
        "amdgpu/6.2.4/ubuntu": [dkms_package(work, "amdgpu-dkms", "amdgpu", "6.8.5")],
        "amdgpu/6.4.2/ubuntu": [dkms_package(work, "amdgpu-dkms", "amdgpu", "6.12.12")],
    }.items():
        key.apt_repository(top / "amd" / folder, "jammy", {"main": debs(*packages)}, Origin="repo.radeon.com")
    (top / "amd/rocm/rocm.gpg.key").write_bytes(key.armoured)
    (top / "key.gpg").write_bytes(key.binary)
    (top / "key.asc").write_bytes(key.armoured)


def publish_rpm(top: Path, work: Path, key: Key) -> None:
    def rpms(*packages: Package) -> list[Path]:
        key.sign_rpms(built := [package.rpm(work) for package in packages])
        return built

    shared = rpms(Package("base", provides="/bin/sh"), Package("desktop-thing"), *_in_step())
    held = (Package("held", each) for each in _VERSIONS)
    key.rpm_repository(top / "epel", rpms(Package("from-epel"), *held))
    epel = "[epel]\nname=epel\nbaseurl=$epel\nenabled=1\ngpgcheck=1\ngpgkey=file:///etc/pki/rpm-gpg/EPEL-$releasever\n"
    el9 = rpms(
        headers("kernel-devel", KERNELS["rocky"], "5.14.0", "427.el9"),
        Package("kernel-headers"),
        Package("epel-release", files={"/etc/yum.repos.d/epel.repo": epel, "/etc/pki/rpm-gpg/EPEL-9": key.armoured}),
    )
    key.rpm_repository(top / "rocky", shared + el9)
    key.rpm_repository(
        top / "leap", shared + rpms(headers("kernel-default-devel", KERNELS["leap"], "6.4.0", "150600.23.25.1"))
    )

    toolkit = rpms(Package("cuda-toolkit-13-0", conflicts="desktop-thing"))
    drivers = rpms(
        *(Package("nvidia-open", each, needs=f"kmod-nvidia-open-dkms={each}") for each in _VERSIONS),
        *(dkms_package(work, "kmod-nvidia-open-dkms", "nvidia", each) for each in _VERSIONS),
    )
    streams = "".join(_STREAM.format(branch=version[:3], version=version) for version in _VERSIONS)
    for distro, packages, modules in (("rhel9", toolkit + drivers, streams), ("sles15", toolkit, "")):
        key.rpm_repository(cuda := top / f"nvidia/compute/cuda/repos/{distro}/x86_64", packages, modules)
        (cuda / "D42D0685.pub").write_bytes(key.armoured)
    signed = {f"/usr/lib/modules/{KERNELS['leap']}/updates/nvidia.ko": module_file(work, _VERSIONS[0])}
    suse = rpms(
        Package("nvidia-open-driver-G06-signed-kmp-meta", _VERSIONS[0], files=signed),
        Package("nvidia-compute-utils-G06", _VERSIONS[0]),
    )
    key.rpm_repository(top / "nvidia/opensuse/leap/15.6", suse)

    rocm, driver = rpms(*_rocm("6.4.2")), rpms(dkms_package(work, "amdgpu-dkms", "amdgpu", "6.12.12"))
    for folder in ("rocm/el9/6.4.2/main", "rocm/zyp/6.4.2/main"):
        key.rpm_repository(top / "amd" / folder, rocm)
    for folder in ("amdgpu/6.4.2/el/9.4/main/x86_64", "amdgpu/6.4.2/sle/15.6/main/x86_64"):
        key.rpm_repository(top / "amd" / folder, driver)


class _Handler(SimpleHTTPRequestHandler):
    """What is under /private needs the password that the tests know."""

    def do_GET(self) -> None:
        if self.path.startswith("/private/") and self.headers.get("Authorization") != "Basic Ym9iOmh1bnRlcjI=":
            self.send_response(401)
            self.send_header("WWW-Authenticate", 'Basic realm="mirror"')
            self.send_header("Content-Length", "0")
            self.end_headers()
            return
        self.path = self.path.removeprefix("/private")
        super().do_GET()

    def log_message(self, *_) -> None:
        pass


@contextmanager
def serving(top: Path) -> Iterator[str]:
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_Handler, directory=top)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
