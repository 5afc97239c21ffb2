"""What the machine adds to a log. It may not be the machine that wrote it, so it only settles ambiguous messages."""

from collections.abc import Callable, Mapping

from gpurig.catalog.causes import Cause
from gpurig.model.machine import Cuda, Gpu, Machine, NvidiaDriver
from gpurig.model.versions import older
from gpurig.model.wording import listed, size

_VECTOR_FLAGS = ("sse4_2", "avx", "avx2", "fma", "avx512f")


def _of(machine: Machine, vendor: str | None) -> list[Gpu]:
    return [gpu for gpu in machine.gpus or () if gpu.vendor == vendor]


def _only(machine: Machine, vendor: str, other: str) -> bool:
    cards = [gpu for gpu in _of(machine, vendor) if not gpu.integrated]
    return bool(cards) and not _of(machine, other) and not _of(machine, None)


def _unbound(machine: Machine, vendor: str, rival: str) -> bool:
    gpus = _of(machine, vendor)
    return bool(gpus) and all(gpu.driver in (None, rival) for gpu in gpus)


def _x86_flags(machine: Machine) -> set[str]:
    return set(machine.cpu.flags or ()) if machine.cpu.arch in (None, "x86_64") else set()


# Each holds only where it is known: an unknown field gives neither a clue nor its opposite.
CLUES: dict[str, Callable[[Machine], bool]] = {
    "only-amd": lambda machine: _only(machine, "amd", "nvidia"),
    "only-nvidia": lambda machine: _only(machine, "nvidia", "amd"),
    "igpu-beside": lambda machine: {gpu.integrated for gpu in _of(machine, "amd")} >= {True, False},
    "nvidia-unbound": lambda machine: _unbound(machine, "nvidia", "nouveau"),
    "amd-unbound": lambda machine: _unbound(machine, "amd", "radeon"),
    "no-avx": lambda machine: bool(_x86_flags(machine)) and "avx" not in _x86_flags(machine),
    "every-avx": lambda machine: _x86_flags(machine) >= set(_VECTOR_FLAGS),
    "no-access": lambda machine: machine.gpu_access is False,
    "container": lambda machine: machine.container is True,
}


def clues(machine: Machine) -> set[str]:
    return {f"machine:{name}" for name, holds in CLUES.items() if holds(machine)}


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
