"""A machine that someone described: in machine files, in pasted output, or in both."""

from collections.abc import Sequence

from gpurig.model.machine import Machine
from gpurig.probing import machine_file
from gpurig.probing.merge import View, merge


def described(documents: Sequence[tuple[str, str]]) -> Machine:
    """Each document is a name and a text. Where they disagree, the later one wins."""
    return merge([View.of(machine_file.parse(text, origin)) for origin, text in reversed(documents)])
