"""rocminfo, whole or through grep. An override changes an agent's name, but not its chip id or marketing name."""

import re
from collections.abc import Iterator

from msgspec import UNSET

from gpurig.model.machine import Gpu, Machine
from gpurig.probing import spelling
from gpurig.probing.merge import Sighting, View
from gpurig.probing.pastes.sightings import GFX, amd_sighting, first, runs

_LINE = re.compile(
    r"(?m)^[ \t]*+(Name|Marketing Name|Uuid|Chip ID|BDFID|Device Type|Memory Properties|Board name):[ \t]*(.*)"
    r"|(^ *Agent 1$|HSA Agents|ROCk module|rocminfo)"
)
Agent = dict[str, str]


def read(text: str) -> Iterator[View]:
    wsl = "WSL environment detected" in text
    if wsl:
        yield View(Machine(wsl=True))
    if re.search(r"Unable to open /dev/kfd read-write: (?:Permission denied|Operation not permitted)", text):
        yield View(Machine(gpu_access=False))
    if "ROCk module" in text:
        yield View()
    for agents in _runs_of_agents(text):
        yield from runs(enumerate(_sighting(agent, text, wsl) for agent in agents if _is_gpu(agent)))


def _runs_of_agents(text: str) -> Iterator[list[Agent]]:
    agents: list[Agent] = []
    in_clinfo = False
    for key, value, restart in _LINE.findall(text):
        is_isa = key == "Name" and value.startswith(("amdgcn", "AMD:AMDGPU"))
        # CPUs come first, so one after a GPU belongs to the next run.
        if restart or (key == "Name" and re.search(r"Ryzen|EPYC|Intel", value) and any(map(_is_gpu, agents[-1:]))):
            yield agents
            agents, in_clinfo = [], False
        if key == "Board name" or (in_clinfo and key):  # AMD's clinfo has a "Name" too, after its "Board name"
            in_clinfo = key != "Name"
        elif key:
            key = "ISA" if is_isa else key
            if not agents or key == "Name" or (key in agents[-1] and key in ("Marketing Name", "Chip ID")):
                agents.append({})
            agents[-1].setdefault(key, value)
    yield agents


def _is_gpu(agent: Agent) -> bool:
    if "Name" in agent:
        return bool(re.match(GFX, agent["Name"])) or (agent.get("Device Type") == "GPU" and "Chip ID" in agent)
    name = agent.get("Marketing Name", "")
    named = re.search(r"Radeon|Instinct|\[", name) and not re.search(r"(?i)ryzen|athlon|eng sample", name)
    return bool(named or re.search(GFX, agent.get("ISA", "")))


def _sighting(agent: Agent, text: str, wsl: bool) -> Sighting:
    chip, location = (int(first(r"^(\d{1,5})\b", agent.get(key, "")) or 0) for key in ("Chip ID", "BDFID"))
    gpu = Gpu(
        pci_id=f"1002:{chip:04x}" if chip else None,
        pci_address=spelling.located_at(location) if location else None,
        driver=UNSET if wsl else "amdgpu",
        kfd=None if wsl else True,
        uuid=first(r"^(GPU-[0-9a-f]{16})$", agent.get("Uuid", "")),
        integrated=True if "APU" in agent.get("Memory Properties", "") else None,
    )
    target = first(f"({GFX})", f"{agent.get('Name', '')} {agent.get('ISA', '')}")
    return amd_sighting(agent.get("Marketing Name"), target, text, gpu)
