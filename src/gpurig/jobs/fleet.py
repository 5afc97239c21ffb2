"""Plan for a folder of machine files: one build for all nodes, or the fewest groups."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from math import comb
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from gpurig.host.environment import find_environment
from gpurig.jobs.export import on_its_machine, required
from gpurig.jobs.node_kinds import Kind, kinds_in, weakest
from gpurig.jobs.planner import Planner
from gpurig.model.choice import Candidate
from gpurig.model.findings import Finding
from gpurig.model.offer import Offer
from gpurig.model.plan import Plan
from gpurig.model.request import Request
from gpurig.model.wording import listed
from gpurig.planning.system import system_steps
from gpurig.resolve.choose import choose
from gpurig.resolve.judge import Judge

# What nodes must agree on to share an environment: a build's key, its Python, and its variables.
Share = tuple[str, str, frozenset[tuple[str, str]]]
_MOST_COMBINATIONS = 200_000
_OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"


class Group(Struct):
    machines: tuple[str, ...]
    planner: Planner
    plan: Plan
    kinds: list[Kind]

    def plays(self) -> Iterator[tuple[tuple[str, ...], Plan]]:
        """For each kind of node, its own root steps and then the shared environment."""
        shared = on_its_machine(self.planner.guarded(required(self.plan)))
        offers = tuple(candidate.offer for candidate in self.planner.choice.chosen)
        inside = [step for step in shared.steps if not step.root]
        for kind in self.kinds:
            question = replace(self.planner.question, machine=kind.machine, only=offers)
            choice = choose(question)
            steps = [s for s in inside if choice.device == shared.device or s.purpose != "verify"]
            yield tuple(kind.names), replace(shared, steps=(*system_steps(question, choice), *steps))


class _Node:
    """One kind of machine, with its own best plan and every build that would do for it."""

    def __init__(self, kind: Kind, planner: Planner) -> None:
        self.kind, self.planner, self.plan = kind, planner, planner.plan()
        self.shares: dict[Share, Offer] = {}
        hidden = {name: value for name, value in self.plan.env.items() if name != _OVERRIDE}
        for candidate in planner.choice.considered if self.plan.route != "none" else ():
            if _no_worse(candidate, planner.choice.chosen):
                variables = frozenset(
                    (hidden | ({_OVERRIDE: candidate.override} if candidate.override else {})).items()
                )
                self.shares |= {
                    (candidate.offer.key, python, variables): candidate.offer for python in candidate.pythons
                }

    def take_gpu_builds(self, shares: dict[Share, Offer]) -> None:
        """A node without a GPU, such as a login node, runs a GPU build wherever its CPU and glibc allow."""
        question = self.planner.question
        judge, wishes = Judge(question, ()), {wish.framework: wish for wish in question.wishes.frameworks}
        offers = {offer.key: offer for offer in shares.values()}
        judged = {
            key: judge(replace(offer, system_rocm=None), wishes[offer.package.name]) for key, offer in offers.items()
        }
        self.shares |= {
            s: offer for s, offer in shares.items() if judged[s[0]].verdict != "fails" and s[1] in judged[s[0]].pythons
        }


def plan_fleet(folder: Path, request: Request, settings: dict[str, Any]) -> list[Group]:
    """The largest group first. Several groups get environments ENV-1, ENV-2 and so on."""
    channel: dict[str, Sequence[Offer]] = {}
    anew: dict[str, Any] = settings | {"anew": True, "channel": channel}
    nodes = [_Node(kind, Planner(request, kind.machine, **anew)) for kind in kinds_in(folder)]
    gpu_builds = {share: offer for node in nodes if node.plan.device != "cpu" for share, offer in node.shares.items()}
    for node in nodes:
        if node.plan.device == "cpu" and node.shares:
            node.take_gpu_builds(gpu_builds)
    groups = [*_fewest([node for node in nodes if node.shares]), *([node] for node in nodes if not node.shares)]
    groups.sort(key=lambda group: (not group[0].shares, -sum(len(node.kind.names) for node in group)))
    path = str(find_environment(settings["env"]).path)
    places = [settings["env"]] if len(groups) == 1 else [f"{path}-{number}" for number in range(1, len(groups) + 1)]
    return [
        _planned(group, request, settings | {"env": place, "channel": channel})
        for group, place in zip(groups, places, strict=True)
    ]


def _no_worse(candidate: Candidate, chosen: Sequence[Candidate]) -> bool:
    """Sharing may cost releases, but never a doubt, a driver change or a compile that the node alone would not have."""
    best = next(own for own in chosen if own.offer.package.name == candidate.offer.package.name)
    return (
        candidate.verdict in ("fits", best.verdict)
        and (candidate.offer.route != "source" or candidate is best)
        and (not candidate.replaces or candidate.driver == best.driver)
        and candidate.jit <= best.jit
    )


def _fewest(nodes: list[_Node]) -> Iterator[list[_Node]]:
    """An exact set cover while that is cheap, which it is for any real cluster; else the largest sets first."""
    served: dict[tuple[str, frozenset[tuple[str, str]]], dict[str, dict[str, int]]] = {}
    for bit, node in enumerate(nodes):
        for (key, python, variables), offer in node.shares.items():
            by_key = served.setdefault((python, variables), {}).setdefault(offer.package.name, {})
            by_key[key] = by_key.get(key, 0) | 1 << bit
    masks = {1 << bit for bit in range(len(nodes))}
    for frameworks in served.values():
        common = {-1}
        for wish in nodes[0].planner.question.wishes.frameworks:
            common = {mask & own for mask in common for own in frameworks.get(wish.framework, {}).values()}
        masks |= common
    largest = [
        m for m in sorted(masks, key=lambda m: (-m.bit_count(), m)) if not any(m != o and m & o == m for o in masks)
    ]
    everyone, left = (1 << len(nodes)) - 1, (1 << len(nodes)) - 1
    sizes = (size for size in range(1, len(largest) + 1) if comb(len(largest), size) <= _MOST_COMBINATIONS)
    cover = list(
        next((sets for size in sizes for sets in combinations(largest, size) if _union(sets) == everyone), largest)
    )
    while left:
        mask = max(cover, key=lambda mask: (mask & left).bit_count()) & left
        left &= ~mask
        yield [node for bit, node in enumerate(nodes) if mask >> bit & 1]


def _union(masks: Sequence[int]) -> int:
    union = 0
    for mask in masks:
        union |= mask
    return union


def _planned(nodes: list[_Node], request: Request, settings: dict[str, Any]) -> Group:
    names = tuple(sorted(name for node in nodes for name in node.kind.names))
    lead = next((node for node in nodes if node.plan.device != "cpu"), nodes[0])
    planner = Planner(request, weakest(lead.kind.machine, [node.kind.machine for node in nodes]), **settings)
    if len(nodes) > 1:
        shared: dict[str, tuple[Offer, set[str]]] = {}
        for share in set.intersection(*(set(node.shares) for node in nodes)):
            shared.setdefault(share[0], (lead.shares[share], set()))[1].add(share[1])
        only = (
            replace(offer, needs={p: offer.needs[p] for p in sorted(pythons)})
            for _, (offer, pythons) in sorted(shared.items())
        )
        planner.question = replace(planner.question, only=tuple(only))
    plan = planner.plan()
    if len(nodes) > 1 and planner.choice.chosen:
        planner.notes += _per_node(nodes, planner)
        plan = planner.plan()
    return Group(names, planner, plan, [node.kind for node in nodes])


def _per_node(nodes: list[_Node], planner: Planner) -> Iterator[Finding]:
    """What sharing costs each kind of node, and the root steps that each needs for the shared build."""

    offers = tuple(candidate.offer for candidate in planner.choice.chosen)
    for node in nodes:
        names = listed(
            node.kind.names if len(node.kind.names) <= 3 else [*node.kind.names[:2], f"{len(node.kind.names) - 2} more"]
        )
        own = node.planner.choice.chosen[0].offer
        if node.plan.device != "cpu" and own.package.version != offers[0].package.version:
            yield Finding("shared-build", "note", f"Alone, {names} would get {own.title}.")
        question = replace(node.planner.question, only=offers)
        if node.plan.device != "cpu" and (steps := [step.summary for step in system_steps(question, choose(question))]):
            yield Finding(
                "needs-root",
                "warning",
                f"On {names}, first: {listed(steps)}.",
                fix="Run gpurig there, or the Ansible role.",
            )
