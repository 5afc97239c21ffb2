"""The steps outside the environment: drivers, toolkits and permissions."""

from collections.abc import Iterator

from msgspec.structs import replace

from gpurig.model.choice import Choice
from gpurig.model.findings import Finding
from gpurig.model.plan import Step
from gpurig.resolve.question import Question
from gpurig.resolve.system import driver_faults

_CONTAINER_FLAGS = {"cuda": "--gpus all", "rocm": "--device /dev/kfd --device /dev/dri --group-add video"}


def system_steps(question: Question, choice: Choice) -> Iterator[Step]:
    machine, driver = question.machine, choice.driver
    if driver and driver.vendor == "nvidia":
        advice = f"Install the {driver.branch} branch with the {driver.module} module from your distribution or NVIDIA."
        yield _by_hand("driver", f"Install NVIDIA's driver {driver.branch} ({driver.module} module)", advice)
    elif driver:
        yield _by_hand("driver", f"Install AMD's driver {driver.branch}", "Install amdgpu-dkms from AMD's repository.")
    for rocm in {candidate.rocm for candidate in choice.chosen if candidate.rocm}:
        yield _by_hand("toolkit", f"Install ROCm {rocm}", f"Install ROCm {rocm} from AMD's repository.")
    if _lacks_access(question, choice):
        groups = ",".join(machine.gpu_groups or ("render", "video"))
        yield _by_hand("permission", f"Add you to the groups {groups}", f'sudo usermod -aG {groups} "$USER"')
    if driver:
        yield _by_hand("reboot", "Reboot", "sudo reboot")


def _by_hand(purpose: str, summary: str, advice: str) -> Step:
    return Step(purpose=purpose, summary=summary, root=True, advice=(advice,))  # type: ignore[arg-type]


def _lacks_access(question: Question, choice: Choice) -> bool:
    return bool(choice.gpus) and question.machine.gpu_access is False and question.machine.owns_kernel


def root_obstacle(question: Question, choice: Choice) -> Finding | None:
    """Why no build would work under --no-system."""
    if not (question.request.no_system and _lacks_access(question, choice)):
        return None
    summary = "You may not open the GPU's device files, and only root can change that."
    return Finding("device-permission", "error", summary, fix="Leave out --no-system, or ask the administrator.")


def host_needs(question: Question, choice: Choice) -> tuple[Finding, ...]:
    """What only the host of a container or of WSL2 can mend."""
    machine = question.machine
    if machine.owns_kernel or not choice.gpus:
        return ()
    fix = "Install the driver on the host; a container cannot."
    found = [replace(fault, severity="warning", fix=fix) for fault in driver_faults(machine, choice.gpus)]
    if machine.gpu_access is False:
        fix = (
            "Install the GPU's Windows driver." if machine.wsl else f"Start it with {_CONTAINER_FLAGS[choice.device]}."
        )
        found.append(Finding("container-lacks-gpu", "warning", "The GPU cannot be opened from in here.", fix=fix))
    return tuple(found)
