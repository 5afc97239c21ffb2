"""The system steps that mend what `doctor` finds."""

from collections.abc import Collection
from pathlib import Path

from gpurig.model.machine import Machine
from gpurig.model.plan import Step
from gpurig.planning.system.repair import repair_steps


def fix_steps(machine: Machine, causes: Collection[str], root: Path | None = None) -> tuple[Step, ...]:
    """Empty where no system step is known to help. With a root, the GPU is not tried afterwards."""
    return repair_steps(machine, frozenset(causes), foreign=root is not None)
