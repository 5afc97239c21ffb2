"""What the machine adds to a log. It may not be the machine that wrote it, so it only settles ambiguous messages."""

from collections.abc import Callable, Mapping

from gpurig.catalog.causes import Cause
from gpurig.model.machine import Cuda, Machine, NvidiaDriver
from gpurig.model.versions import older
from gpurig.model.wording import listed, size

_VECTOR_FLAGS = ("sse4_2", "avx", "avx2", "fma", "avx512f")


def clues(machine: Machine) -> set[str]:
    """Only what is known: an unknown field gives neither a clue nor its opposite."""
    gpus = machine.gpus or ()
    vendors = {gpu.vendor for gpu in gpus}
    all_named = machine.gpus is not None and None not in vendors
    amd = [gpu for gpu in gpus if gpu.vendor == "amd"]
    nvidia = [gpu for gpu in gpus if gpu.vendor == "nvidia"]
    holds = {
        "only-amd": all_named and bool(amd) and not nvidia and not all(gpu.integrated for gpu in amd),
        "only-nvidia": all_named and bool(nvidia) and not amd,
        "has-gpu": bool(nvidia) or any(not gpu.integrated for gpu in amd),
        "igpu-beside": {gpu.integrated for gpu in amd} >= {True, False},
        "nvidia-unbound": bool(nvidia) and all(gpu.driver in (None, "nouveau") for gpu in nvidia),
        "amd-unbound": bool(amd) and all(gpu.driver in (None, "radeon") for gpu in amd),
        "no-access": machine.gpu_access is False,
        "container": machine.container is True,
    }
    return {f"machine:{name}" for name, true in holds.items() if true}


def _gpus(machine: Machine) -> str | None:
    if machine.gpus is None:
        return None
    return listed(dict.fromkeys(gpu.label for gpu in machine.gpus)) or "no GPU"


def _driver(machine: Machine) -> str | None:
    if isinstance(driver := machine.nvidia, NvidiaDriver) and driver.version:
        return f"NVIDIA driver {driver.version}" + (f" ({driver.module} module)" if driver.module else "")
    bound = [gpu.driver or "no driver" for gpu in machine.gpus or () if isinstance(gpu.driver, str | None)]
    return f"{listed(dict.fromkeys(bound))} bound to its GPU" if bound else None


def _cpu(machine: Machine) -> str | None:
    if machine.cpu.flags is None or machine.cpu.arch not in (None, "x86_64"):
        return machine.cpu.arch and f"an {machine.cpu.arch} CPU"
    missing = [flag.upper() for flag in _VECTOR_FLAGS if flag not in machine.cpu.flags]
    return f"a CPU without {listed(missing, 'or')}" if missing else "a CPU with AVX, AVX2 and AVX-512"


def _named(name: str, version: str | None) -> str | None:
    return f"{name} {version}" if version else None


FACTS: dict[str, Callable[[Machine], str | None]] = {
    "gpus": _gpus,
    "driver": _driver,
    "cpu": _cpu,
    "glibc": lambda machine: _named("glibc", machine.os.glibc),
    "glibcxx": lambda machine: _named("a libstdc++ with GLIBCXX up to", machine.os.glibcxx),
    "kernel": lambda machine: _named("kernel", machine.os.kernel),
    "os": lambda machine: machine.os.id and _named(machine.os.id, machine.os.version),
    "cuda": lambda machine: _named("CUDA", machine.cuda.version) if isinstance(machine.cuda, Cuda) else None,
    "cudnn": lambda machine: _named("cuDNN", machine.cuda.cudnn) if isinstance(machine.cuda, Cuda) else None,
    "rocm": lambda machine: _named("ROCm", listed(machine.rocm_versions)),
    "groups": lambda machine: _named("GPU device nodes owned by", listed(machine.gpu_groups)),
    "secure-boot": lambda machine: {True: "Secure Boot on", False: "Secure Boot off", None: None}[machine.secure_boot],
    "memory": lambda machine: f"{size(machine.memory_bytes)} of memory" if machine.memory_bytes else None,
    "disk": lambda machine: None if machine.disk_free_bytes is None else f"{size(machine.disk_free_bytes)} free",
}


def facts(cause: Cause, machine: Machine, values: Mapping[str, str]) -> tuple[str, ...]:
    """A line of evidence, and a second where the machine cannot have written the log as it is now."""
    known = [fact for name in cause.facts if (fact := FACTS[name](machine))]
    lines = [f"This machine has {'; '.join(known)}."] if known else []
    for name, have in (("glibc", machine.os.glibc), ("glibcxx", machine.os.glibcxx)):
        if name in cause.facts and have and name in values and not older(have, values[name]):
            lines.append("That is new enough: the log is from another machine or container, or an older copy loaded.")
    return tuple(lines)


def remedies(cause: Cause, machine: Machine) -> list[str]:
    """The advice for this kind of system. Inside WSL or a container, the distribution's advice on drivers is wrong."""
    hosts = [name for name, inside in (("wsl", machine.wsl), ("container", machine.container)) if inside]
    systems = (*hosts, machine.os.id or "", *machine.os.like)
    return [cause.fix_on[system] for system in systems if system in cause.fix_on][:1]
