"""A machine that someone described: in machine files, in pasted output, or in both."""

import re
from collections.abc import Sequence

from gpurig.model.errors import InputError
from gpurig.model.machine import Machine
from gpurig.probing import machine_file
from gpurig.probing.lenient_json import looks_like_object
from gpurig.probing.merge import View, merge

_TOOL_JSON = re.compile(r'"(?:card\d+|gpu_data|asic|bdf)"\s*:')  # rocm-smi's and amd-smi's
_MACHINE_KEY = re.compile(r'"(?:gpus|os|cpu)"\s*:')
_WHAT_TO_GIVE = (
    "Give the output of `gpurig probe --json`, or that of nvidia-smi, rocminfo, lspci -nn, lscpu, "
    "cat /etc/os-release or python -m torch.utils.collect_env."
)


def described(documents: Sequence[tuple[str, str]]) -> Machine:
    """Each document is a name and a text. Where they disagree, machine files beat pastes, and later beats earlier."""
    stated: list[View] = []
    pasted: list[View] = []
    for origin, text in reversed(documents):
        if looks_like_object(text) and not _TOOL_JSON.search(text):
            stated.append(View.of(machine_file.parse(text, origin)))
            continue
        from gpurig.probing.pastes import views

        fenced = [View.of(machine_file.parse(block, origin)) for block in _fenced_machine_files(text)]
        found = views(text)
        if not fenced and not found:
            problem = "has nothing about a machine that gpurig can read" if text.strip() else "is empty"
            raise InputError(f"The machine file {origin} {problem}.", _WHAT_TO_GIVE)
        stated += fenced
        pasted += found
    return merge(stated + pasted)


def _fenced_machine_files(post: str) -> list[str]:
    blocks = (block.partition("\n")[2] for block in post.split("```")[1::2])
    whole_post = post.lstrip().startswith("```") and post.count("```") == 2
    return [
        block
        for block in blocks
        if looks_like_object(block) and _MACHINE_KEY.search(block) and (whole_post or '"schema"' in block)
    ]
