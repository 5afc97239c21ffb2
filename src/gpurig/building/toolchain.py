"""The compiler, sysroot, toolkit and tools of one build, at versions that suit each other."""

import os
import platform
import shutil
from pathlib import Path

from msgspec import Struct

from gpurig.building import cuda
from gpurig.building.folders import link, write_script
from gpurig.building.prefixes import Say, prefix
from gpurig.catalog.recipes_tools import cuda_packages
from gpurig.host.process import run
from gpurig.model.build import Build
from gpurig.model.errors import StepError
from gpurig.model.machine import Machine
from gpurig.model.sources import Sources
from gpurig.model.versions import number, older, short, within

_TRIPLET = "x86_64-conda-linux-gnu-"


class Toolchain(Struct, frozen=True, kw_only=True):
    prefix: Path  # conda-forge's packages
    cc: Path
    cxx: Path
    launcher: Path  # ccache or sccache
    cuda: Path | None = None


def fetch_toolchain(build: Build, target: Machine, sources: Sources, say: Say) -> Toolchain:
    sccache = _wants_sccache() and build.recipe.builder != "tensorflow"
    own_sccache = shutil.which("sccache") if sccache else None
    extra = ["sccache"] if sccache and not own_sccache else []
    options = [([*specs, *extra], glibc) for specs, glibc in _options(build, target)]
    folder = prefix(f"the tools for {build.title}", options, sources, say)
    cc, cxx = (
        (folder / "bin" / f"{_TRIPLET}{name}" for name in ("gcc", "g++")) if build.glibc else _system_compiler(build)
    )
    return Toolchain(
        prefix=folder,
        cc=cc,
        cxx=cxx,
        launcher=Path(own_sccache or folder / "bin" / ("sccache" if sccache else "ccache")),
        cuda=cuda.toolkit(build.tools["cuda"], folder, sources, say) if "cuda" in build.tools else None,
    )


def _wants_sccache() -> bool:
    """Whoever has set it up has a shared cache or a cluster behind it."""
    config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "sccache" / "config"
    return any(name.startswith("SCCACHE_") for name in os.environ) or config.is_file()


def _options(build: Build, target: Machine) -> list[tuple[list[str], str]]:
    """The best first. Libraries end up in the wheel, so they are solved for the sysroot's glibc, or the target's."""
    abi = f"cp{build.python.replace('.', '')}{'m' * older(build.python, '3.8')}"
    specs = [f"python {build.python}.*", f"python_abi * *_{abi}", *build.recipe.packages]
    specs += [f"gxx_impl_linux-64 {build.tools['gcc']}.*", f"sysroot_linux-64 {build.glibc}.*"] if build.glibc else []
    specs += [f"clangxx {build.tools['clang']}.*", "lld"] if "clang" in build.tools else []
    here = platform.libc_ver()[1]
    lowest = min(here, target.os.glibc or here, key=number)
    glibcs = list(dict.fromkeys((min(build.glibc or lowest, here, key=number), lowest)))
    version = build.tools.get("cuda")
    if version is None:
        return [(specs, glibc) for glibc in glibcs]
    pins = [f"{'cudatoolkit' if older(version, '11') else 'cuda-version'} {version}.*"]
    if cuda_packages(version).compiler:  # an older nvcc of the same major version makes code that newer libraries run
        pins.append(f"cuda-version >={short(version, 1)},<{version}")
    return [([*specs, pin], glibc) for pin in pins for glibc in glibcs]


def _system_compiler(build: Build) -> tuple[Path, Path]:
    cc, cxx = shutil.which(os.environ.get("CC") or "gcc"), shutil.which(os.environ.get("CXX") or "g++")
    if not cc or not cxx:
        fix = "Install g++ (gcc-c++ on rpm systems), or set CC and CXX."
        raise StepError(
            f"{build.title} needs the system's C++ compiler, and there is none.", fix, cause="compiler-unsupported"
        )
    release, oldest = run([cxx, "-dumpversion"], timeout=20).stdout, build.recipe.gcc.partition("..")[0]
    if number(release) and not within(release, f"{oldest}.."):
        summary = f"{build.title} needs gcc {oldest} or later, and {cxx} is {release.strip()}."
        raise StepError(summary, "Set CC and CXX to a newer one.", cause="compiler-unsupported")
    return Path(cc), Path(cxx)


def lay_out(toolchain: Toolchain, folder: Path) -> None:
    """bin has the tools under their plain names, and cached has compilers that go through the compile cache."""
    for program in toolchain.prefix.glob(f"bin/{_TRIPLET}*") if toolchain.cc.name.startswith(_TRIPLET) else ():
        link(folder / "bin" / program.name.removeprefix(_TRIPLET), program)
    write_script(folder / "cached" / "gcc", toolchain.launcher, toolchain.cc)
    write_script(folder / "cached" / "g++", toolchain.launcher, toolchain.cxx)
