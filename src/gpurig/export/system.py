"""A root step in sh."""

from shlex import join

from gpurig.model.plan import Step
from gpurig.model.sources import Sources


def system_script(step: Step, sources: Sources) -> str:
    return f"printf '%s\\n' {join([f'By hand, if not done yet: {step.summary}', *step.advice])} >&2"
