"""Tiny real packages under the vendors' names, as .deb and .rpm."""

from dataclasses import dataclass, field
from pathlib import Path

from tests.system.signing import tool

# DKMS runs this in place of a compiler. A test can make it fail, as a kernel that is too new does.
_BUILD = """\
if [ -e /var/tmp/break-dkms ]; then echo "error: implicit declaration of function 'follow_pfn'"; exit 1; fi
cp module.bin {module}.ko
"""
_DKMS_CONF = """\
PACKAGE_NAME={module}
PACKAGE_VERSION={version}
BUILT_MODULE_NAME[0]={module}
DEST_MODULE_LOCATION[0]=/updates
STRIP[0]=no
MAKE[0]="sh build.sh"
CLEAN=true
AUTOINSTALL=yes
"""


@dataclass
class Package:
    name: str
    version: str = "1.0"
    release: str = "1"
    needs: str = ""  # names, or NAME=VERSION
    conflicts: str = ""
    provides: str = ""
    files: dict[str, str | bytes] = field(default_factory=dict)
    after_install: str = ""
    before_removal: str = ""

    def _stage(self, folder: Path) -> dict[str, str | bytes]:
        files = self.files or {f"/usr/share/stand-ins/{self.name}": self.version}
        for path, content in files.items():
            (file := folder / path.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return files

    def _needs(self, exactly: str) -> str:
        needs = (need.partition("=") for need in self.needs.split())
        return ", ".join(name + (exactly.format(version) if version else "") for name, _, version in needs)

    def deb(self, folder: Path) -> Path:
        stage = folder / f"{self.name}_{self.version}"
        self._stage(stage)
        (stage / "DEBIAN").mkdir()
        fields = {
            "Package": self.name, "Version": f"{self.version}-{self.release}", "Architecture": "amd64",
            "Maintainer": "Stand-in <vendor@example.org>", "Description": "stand-in",
            "Depends": self._needs(" (= {}-1)"), "Conflicts": self.conflicts, "Provides": self.provides,
        }  # fmt: skip
        (stage / "DEBIAN/control").write_text("".join(f"{name}: {value}\n" for name, value in fields.items() if value))
        for name, script in (("postinst", self.after_install), ("prerm", self.before_removal)):
            if script:
                (stage / "DEBIAN" / name).write_text(f"#!/bin/sh\nset -e\n{script}\n")
                (stage / "DEBIAN" / name).chmod(0o755)
        tool("dpkg-deb", "--root-owner-group", "-Zgzip", "--build", stage, f"{stage}.deb")
        return Path(f"{stage}.deb")

    def rpm(self, folder: Path) -> Path:
        stage = folder / f"{self.name}-{self.version}"
        files = self._stage(stage / "files")
        folders = {str(up) for path in files for up in Path(path).parents if len(up.parts) > 2}
        fields = {
            "Name": self.name, "Version": self.version, "Release": self.release, "Summary": "stand-in",
            "License": "MIT", "AutoReqProv": "no", "Requires": self._needs(" = {}"), "Conflicts": self.conflicts,
            "Provides": self.provides,
        }  # fmt: skip
        sections = {
            "description": "stand-in", "install": f"cp -a {stage}/files/. %{{buildroot}}",
            "post": self.after_install, "preun": self.before_removal,
            "files": "\n".join((*files, *(f"%dir {name}" for name in folders))),
        }  # fmt: skip
        (stage / "spec").write_text(
            "".join(f"{name}: {value}\n" for name, value in fields.items() if value)
            + "".join(f"%{name}\n{text}\n" for name, text in sections.items() if text)
        )
        macros = (f"_topdir {stage}", f"_dbpath {stage}/db", "__os_install_post %{nil}", "_build_id_links none")
        tool("rpmbuild", "-bb", *(f"--define={macro}" for macro in macros), stage / "spec")
        return next(stage.glob("RPMS/*/*.rpm"))


def module_file(folder: Path, version: str) -> bytes:
    """An ELF file that modinfo reads a version from."""
    source = folder / "module.c"
    source.write_text(f'__attribute__((section(".modinfo"), used)) static const char info[] = "version={version}";')
    tool("gcc", "-c", source, "-o", folder / "module.o")
    return (folder / "module.o").read_bytes()


def dkms_package(folder: Path, name: str, module: str, version: str, **fields: str) -> Package:
    """The real DKMS builds it for every kernel that has headers."""
    source = f"/usr/src/{module}-{version}"
    files = {
        f"{source}/dkms.conf": _DKMS_CONF.format(module=module, version=version),
        f"{source}/build.sh": _BUILD.format(module=module),
        f"{source}/module.bin": module_file(folder, version),
    }
    build = f'[ ! -d "/lib/modules/$k/build" ] || dkms install {module}/{version} -k "$k"'
    return Package(
        name,
        version,
        files=files,
        after_install=f"dkms add {module}/{version} || true\nfor k in $(ls /lib/modules); do {build}; done",
        before_removal=f"dkms remove {module}/{version} --all || true",
        **fields,
    )


def headers(name: str, kernel: str, version: str = "1.0", release: str = "1") -> Package:
    return Package(name, version, release, files={f"/usr/lib/modules/{kernel}/build/include/version.h": kernel})
