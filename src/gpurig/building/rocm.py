"""ROCm for a build: the system's, whose hipcc compiles for AMD's GPUs."""

import os
import re
from pathlib import Path

from gpurig.building.sources import read_if_present
from gpurig.building.toolchain import TRIAL_KERNEL, Toolchain, Toolkit, Trial
from gpurig.catalog.packages import package_info
from gpurig.core.build import Build
from gpurig.core.errors import StepError
from gpurig.core.sources import Sources
from gpurig.core.versions import number, short
from gpurig.core.wording import Say
from gpurig.host.process import run

is_system_toolkit = True
word_names = ("rocm",)

_DISTRIBUTION_PREFIX = Path("/usr")  # where Debian and Fedora put their own packages of ROCm
_VERSION_HEADER = "rocm-core/rocm_version.h"


def check_installed(build: Build) -> None:
    find_rocm(build.tools["rocm"])


def list_conda_pins(build: Build) -> list[str]:
    return []


def set_up(build: Build, toolchain: Toolchain, folder: Path, sources: Sources, say: Say) -> Toolkit:
    version = build.tools["rocm"]
    root = find_rocm(version)
    distribution = package_info(build.name).built_as.get("rocm", build.name).replace("-", "_")
    option = "--amdgpu-target" if number(version) < (5,) else "--offload-arch"
    clang = _find_clang(root)
    # The target's ROCm may be another patch release, which AMD's link /opt/rocm then leads to.
    libraries: tuple[str, ...] = (str(root.resolve() / "lib"), "/opt/rocm/lib")
    variables = {"ROCM_PATH": str(root), "ROCM_HOME": str(root)}
    if root == _DISTRIBUTION_PREFIX:
        libraries = ()
        variables["HIP_CLANG_PATH"] = str(clang.parent)  # FindHIP.cmake would assume ROCM_PATH/llvm/bin
        variables |= _find_device_libraries(clang) | _find_cmake_modules(root) | _supply_version_header(root, folder)
    command: list[str | Path] = [root / "bin" / "hipcc", *(f"{option}={target}" for target in build.targets), "-c"]
    return Toolkit(
        device="rocm",
        path_last=(root / "bin",),
        cmake_prefixes=(root,),
        variables=variables,
        # CMake's HIP language refuses hipcc.
        extension_variables={"HIPCXX": f"{clang}++", "CMAKE_HIP_COMPILER_LAUNCHER": str(toolchain.launcher)},
        words={"rocm": [root], "clang": [clang], "distribution": [distribution]},
        library_folders=libraries,
        trial=Trial("trial.hip", f"#include <hip/hip_runtime.h>\n{TRIAL_KERNEL}", command),
    )


def find_rocm(version: str) -> Path:
    """The folder of an installed ROCm of the same minor release that has hipcc."""
    named = [Path(os.environ[name]) for name in ("ROCM_PATH", "ROCM_HOME") if os.environ.get(name)]
    opt = Path("/opt")
    folders = [*named, opt / "rocm", *sorted(opt.glob("rocm-*"), reverse=True), *sorted(opt.glob("rocm/core-*"))]
    folders.append(_DISTRIBUTION_PREFIX)
    releases = {folder: release for folder in folders if (release := _read_release(folder))}
    matching = [folder for folder, release in releases.items() if short(release) == short(version)]
    for folder in matching:
        if (folder / "bin" / "hipcc").exists():
            return folder

    summary = f"Compiling needs ROCm {short(version)} on this machine."
    fix = "Install it with its development packages, or set ROCM_PATH. `gpurig install rocm` does the first."
    if not releases:
        raise StepError(summary, fix, cause="toolkit-not-found")
    evidence = ("; ".join(f"{folder} is {release}" for folder, release in releases.items()),)
    if not matching:
        raise StepError(summary, fix, cause="toolkit-mismatch", evidence=evidence)
    summary = f"ROCm {short(version)} in {matching[0]} has no hipcc."
    raise StepError(summary, fix, cause="toolkit-not-found", evidence=evidence)


def _find_clang(root: Path) -> Path:
    """AMD's own has it in a fixed place. A distribution's uses one of the system's, which hipconfig names."""
    own = root / "llvm" / "bin" / "clang"
    if not own.exists() and (named := run([root / "bin" / "hipconfig", "--hipclangpath"], timeout=60).stdout.strip()):
        return Path(named, "clang")
    return own


def _find_device_libraries(clang: Path) -> dict[str, str]:
    """A distribution keeps them among clang's own files, where clang stops looking once ROCM_PATH is set."""
    folder = Path(run([clang, "-print-resource-dir"], timeout=60).stdout.strip(), "amdgcn", "bitcode")
    if not folder.is_absolute() or not folder.is_dir():
        return {}
    return {"HIP_DEVICE_LIB_PATH": str(folder)}


def _find_cmake_modules(root: Path) -> dict[str, str]:
    """torch looks for FindHIP.cmake only in lib/cmake, and a distribution keeps it in lib64 or a multiarch folder."""
    found = [*root.glob("lib*/cmake/hip/FindHIP.cmake"), *root.glob("lib/*-linux-gnu/cmake/hip/FindHIP.cmake")]
    return {"CMAKE_MODULE_PATH": str(found[0].parent)} if found else {}


def _supply_version_header(root: Path, folder: Path) -> dict[str, str]:
    """torch reads ROCm's release from a header of rocm-core, which Debian does not package."""
    if (root / "include" / _VERSION_HEADER).exists():
        return {}
    header = folder / "include" / _VERSION_HEADER
    if not header.exists():  # a newer file would make a resumed build compile again
        major, minor, patch = (*number(_read_release(root) or ""), 0)[:3]
        values = {"VERSION_MAJOR": major, "VERSION_MINOR": minor, "VERSION_PATCH": patch}
        text = "".join(f"#define ROCM_{name} {value}\n" for name, value in values.items())
        header.parent.mkdir(parents=True, exist_ok=True)
        header.write_text(f'{text}#define ROCM_BUILD_INFO "{major}.{minor}.{patch}"\n', encoding="ascii")
    return dict.fromkeys(("ROCM_INCLUDE_DIRS", "CPLUS_INCLUDE_PATH"), str(folder / "include"))


def _read_release(folder: Path) -> str | None:
    """From AMD's version file. A distribution's packages have none, so their HIP's release stands for it."""
    for file in sorted(folder.glob(".info/version*")):
        if release := number(file.read_text(errors="replace")):
            return ".".join(map(str, release))
    header = read_if_present(folder / "include" / "hip" / "hip_version.h")
    return ".".join(re.findall(r"(?m)^#define HIP_VERSION_M(?:AJ|IN)OR (\d+)", header)) or None
