"""NVIDIA's libcuda: the copy that the loader would take, against the kernel module that is loaded."""

import re
from collections.abc import Iterator

from gpurig.diagnose.doctor import modules
from gpurig.diagnose.doctor.origins import set_in
from gpurig.diagnose.doctor.patient import Patient
from gpurig.diagnose.doctor.problem import Problem
from gpurig.host.files import Files
from gpurig.model.versions import number
from gpurig.probing.libraries import Libraries, elf_arch

_LIBCUDA = "libcuda.so.1"
_WSL = "/usr/lib/wsl/lib"


def check(patient: Patient) -> Iterator[Problem]:
    files, loaded = patient.files, patient.machine.nvidia_version
    if files is None or patient.vendor != "nvidia" or patient.machine.gpu_access is False:
        return
    system = _first(files, Libraries(files).folders)
    chosen = _first(files, [folder for folder in patient.variables.get("LD_LIBRARY_PATH", "").split(":") if folder])
    path = chosen or system
    if chosen and "stubs" in files.real(chosen).split("/"):
        summary = "LD_LIBRARY_PATH puts the toolkit's stub of libcuda, made for linking, ahead of the driver's."
        yield _shadowed(patient, summary, chosen)
    elif patient.machine.wsl:
        if path and _version(files, path) and files.exists(f"{_WSL}/{_LIBCUDA}") and not patient.machine.container:
            summary = "A Linux driver's libcuda is loaded in place of the one that Windows provides."
            fix = f"Remove NVIDIA's Linux driver packages: under WSL, libcuda must come from {_WSL}."
            yield Problem("library-shadowed", "error", summary, (files.real(path),), fix, basis="forecast")
    elif loaded and path is None:
        yield from _absent(patient, files, loaded)
    elif loaded and path and (version := _version(files, path)) and number(version) != number(loaded):
        # cuda-compat is made to run on an older module; whether this GPU allows it, the driver itself will say.
        if "/compat" in files.real(path) and number(version) > number(loaded):
            return
        if chosen and _version(files, system) == loaded:
            yield _shadowed(patient, f"LD_LIBRARY_PATH puts libcuda {version} ahead of the driver's, {loaded}.", chosen)
        else:
            yield _mismatch(patient, files, files.real(path), version, loaded)


def _first(files: Files, folders: list[str]) -> str | None:
    """The loader passes over a 32-bit copy."""
    paths = (f"{folder}/{_LIBCUDA}" for folder in folders)
    return next((path for path in paths if files.exists(path) and elf_arch(files, path) != "i686"), None)


def _version(files: Files, path: str | None) -> str | None:
    found = re.search(r"\.so\.(\d{3}\.\d+(?:\.\d+)?)$", files.real(path)) if path else None
    return found[1] if found else None


def _shadowed(patient: Patient, summary: str, path: str) -> Problem:
    fix = f"Take {path.rpartition('/')[0]} out of LD_LIBRARY_PATH."
    evidence = (path, *set_in(patient, "LD_LIBRARY_PATH"))
    return Problem("library-shadowed", "error", summary, evidence, fix, basis="forecast")


def _absent(patient: Patient, files: Files, loaded: str) -> Iterator[Problem]:
    cache = files.data("/etc/ld.so.cache", 16 << 20)
    if not cache or _LIBCUDA.encode() in cache:
        return  # it may lie where only this system's own loader looks, as on NixOS
    if patient.machine.container:
        summary = f"The container has the GPU's device nodes, but not the host's {_LIBCUDA}."
        fix = "Start it with `--gpus all`, and with `compute` among its NVIDIA_DRIVER_CAPABILITIES."
        yield Problem("container-lacks-gpu", "error", summary, fix=fix, basis="forecast")
    else:
        summary = f"Kernel module {loaded} is loaded, but its {_LIBCUDA} is not installed."
        fix = (
            "Install the driver's compute libraries in that version: libcuda1 on Debian, libnvidia-compute on Ubuntu, "
            "xorg-x11-drv-nvidia-cuda from RPM Fusion, nvidia-driver-cuda from NVIDIA's RPM repositories."
        )
        yield Problem("library-not-found", "error", summary, fix=fix, basis="forecast")


def _mismatch(patient: Patient, files: Files, path: str, version: str, loaded: str) -> Problem:
    summary = f"The loaded kernel module is {loaded}, but libcuda is {version}."
    sources = [source.version for source in modules.dkms_sources(files, "nvidia")]
    if patient.machine.container:
        fix = "Remove NVIDIA's driver packages from the image: the container runtime brings the host's."
    elif not sources:
        fix = "Reboot. If it persists, the module and the libraries come from different packages: keep one driver."
    elif version in sources:
        fix = "The driver was upgraded since the last boot: reboot. If it persists, rebuild the initramfs."
    else:
        fix = f"A reboot will not help, since DKMS has only {sources[-1]}. Remove both drivers, and install one."
    return Problem("driver-library-mismatch", "error", summary, (path,), fix)
