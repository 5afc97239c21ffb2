"""What a build step does, as data."""

from gpurig.model.actions import Action, InstallWheels
from gpurig.model.build import Build
from gpurig.model.machine import Machine


class PrepareBuilds(Action, frozen=True, kw_only=True, tag="prepare_builds"):
    """Everything that can fail early, for all builds, before the first of them starts."""

    builds: tuple[Build, ...]
    machine: Machine
    rocm_follows: bool = False  # a later step installs the system's ROCm


class Compile(Action, frozen=True, kw_only=True, tag="compile"):
    build: Build
    machine: Machine  # the wheel is checked against it; it has only the GPUs to serve, and the driver to come
    runs_as: str | None = None  # the target that HSA_OVERRIDE_GFX_VERSION makes them report
    torch: InstallWheels | None = None  # a prebuilt torch to build against
    torch_in_environment: bool = False  # or the one that the environment holds by then
    jobs: int | None = None


BuildAction = PrepareBuilds | Compile
