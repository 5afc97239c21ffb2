"""Which GPUs the visibility variables leave to a program."""

from collections.abc import Iterator, Mapping

from msgspec import UNSET

from gpurig.diagnose.doctor.origins import set_in
from gpurig.diagnose.doctor.patient import Patient
from gpurig.diagnose.doctor.problem import Problem, Repair
from gpurig.fit.amd import runs_on
from gpurig.model.machine import Gpu

_CUDA, _HIP, _ROCR = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"


def visible(patient: Patient) -> list[Gpu]:
    """In the order in which a framework numbers them. Where the variables cannot be read here, all."""
    gpus = _offered(patient)
    for name in _applied(patient):
        gpus = _chosen(gpus, patient.variables[name])
    return gpus


def _offered(patient: Patient) -> list[Gpu]:
    return [
        gpu
        for gpu in patient.machine.gpus or ()
        if gpu.vendor == patient.vendor and gpu.driver in (UNSET, "nvidia", "amdgpu") and gpu.kfd is not False
    ]


def _applied(patient: Patient) -> list[str]:
    """ROCr filters first. HIP falls back on CUDA's variable; whether an empty one hides all depends on its release."""
    variables = patient.variables
    if patient.vendor == "nvidia":
        return [_CUDA] if _CUDA in variables else []
    return [*([_ROCR] if _ROCR in variables else []), *[name for name in (_HIP, _CUDA) if variables.get(name)][:1]]


def _chosen(gpus: list[Gpu], value: str) -> list[Gpu]:
    """The list ends at its first item that names no GPU."""
    places: list[int] = []
    for item in (item.strip() for item in value.split(",")):
        if item.startswith("MIG-") or (item.startswith("GPU-") and not all(gpu.uuid for gpu in gpus)):
            return gpus
        named = [
            place
            for place, gpu in enumerate(gpus)
            if (item.isdecimal() and int(item) == place)
            or (item.startswith("GPU-") and (gpu.uuid or "").startswith(item))
        ]
        if len(named) != 1:
            break
        places += named
    return [gpus[place] for place in dict.fromkeys(places)]


def check(patient: Patient) -> Iterator[Problem]:
    offered, seen, variables = _offered(patient), visible(patient), patient.variables
    names = _applied(patient)
    settings = _settings(variables, names)
    origins = tuple(line for name in names for line in set_in(patient, name))
    if offered and not seen:
        numbers = "0" if len(offered) == 1 else f"0 to {len(offered) - 1}"
        fix = f"Run `unset {' '.join(names)}`, or name a GPU that exists ({numbers})."
        fix += " This is a Slurm job: ask for one with --gpus=1." if "SLURM_JOB_ID" in variables else ""
        yield Problem("gpu-hidden", "error", f"{settings} hides every GPU.", origins, fix, basis="forecast")
    elif patient.vendor == "amd" and (empty := [name for name in (_HIP, _CUDA) if variables.get(name) == ""]):
        summary = f"{empty[0]} is empty, which hides every GPU from newer ROCm releases."
        yield Problem("gpu-hidden", "warning", summary, set_in(patient, empty[0]), "Unset it.", basis="forecast")
    if "jax" in patient.builds and variables.get(name := "JAX_PLATFORMS", "").startswith("cpu"):
        summary = f"{_settings(variables, [name])} keeps JAX off the GPU."
        yield Problem("gpu-hidden", "error", summary, set_in(patient, name), f"Run `unset {name}`.", framework="jax")
    integrated, cards = [gpu for gpu in seen if gpu.integrated], [gpu for gpu in offered if not gpu.integrated]
    if integrated and cards:
        yield from _integrated(patient, integrated[0], seen, names, origins)


def _settings(variables: Mapping[str, str], names: list[str]) -> str:
    return " with ".join(f'{name}="{variables[name]}"' for name in names)


def _integrated(
    patient: Patient, igpu: Gpu, seen: list[Gpu], names: list[str], origins: tuple[str, ...]
) -> Iterator[Problem]:
    numbers = ",".join(str(place) for place, gpu in enumerate(_offered(patient)) if not gpu.integrated)
    fix = f"Set {_ROCR}={numbers}" + "".join(f", and unset {name}" for name in names if name != _ROCR) + "."
    build = patient.build_for("rocm")
    repair = Repair() if names else Repair(complete=tuple(patient.builds))
    if seen[0] is igpu and (names or (build and patient.live)):
        summary = f"GPU 0 is the integrated {igpu.label}, so programs take it in place of {patient.gpus[0].label}."
        yield Problem("igpu-selected", "error", summary, origins, fix, repair=repair)
    elif build and patient.live and not runs_on(build.gfx, igpu.arch or ""):
        summary = f"The integrated {igpu.label} is visible beside the card, and the build has no kernels for it."
        yield Problem("igpu-selected", "warning", summary, origins, fix, basis="forecast", repair=repair)
    else:
        summary = f"ROCm lists the integrated {igpu.label} too, unless a variable hides it."
        yield Problem("igpu-selected", "note", summary, fix=f"{fix} `gpurig install` does so for its environment.")
