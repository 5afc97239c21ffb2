"""From a request to a plan: gather what the pure core needs, and ask again where a choice falls through."""

import os
import re
from collections.abc import Callable, Sequence
from datetime import date
from pathlib import Path

from msgspec.structs import replace

from gpurig.catalog.projects import framework_of, parent_of, projects
from gpurig.host.environment import find_environment
from gpurig.model.actions import InstallConda
from gpurig.model.choice import Choice
from gpurig.model.environment import Target
from gpurig.model.errors import InputError, NetworkError, NothingFitsError
from gpurig.model.findings import Finding, errors
from gpurig.model.machine import Machine
from gpurig.model.offer import Offer
from gpurig.model.plan import Plan
from gpurig.model.request import Request, Wishes
from gpurig.model.sources import Sources
from gpurig.model.specifiers import demand, split
from gpurig.model.versions import short
from gpurig.model.wording import did_you_mean, listed
from gpurig.planning.plan import plan_of
from gpurig.resolve.choose import choose
from gpurig.resolve.question import Question
from gpurig.resolve.wishes import read_wishes, uncatalogued

Say = Callable[[str], None]
_MOST_CONDA_TRIES = 12


class Planner:
    def __init__(
        self,
        request: Request,
        machine: Machine,
        *,
        foreign: bool,
        env: str | Path | None = None,
        root: Path | None = None,
        mirrors: Sequence[str] = (),
        offline: bool = False,
        refresh: bool = False,
        installing: bool = False,
        say: Say = lambda text: None,
    ) -> None:
        self.say, self.root, self.installing = say, root, installing
        self.environment = find_environment(env)
        self.mirrors, self.offline = mirrors, offline
        self.choice = Choice(device="cpu")
        self.notes: list[Finding] = []
        self._sources: Sources | None = None
        self._channel: dict[str, Sequence[Offer]] = {}
        # This folder's environment says nothing about another machine, unless it is named or is to be changed.
        aside = foreign and env is None and not installing
        target = Target(path=str(self.environment.path)) if aside else self.environment.target()
        request = _checked(request, target)
        self.question = Question(
            machine=machine,
            request=request,
            wishes=self._held(read_wishes(request, target, machine.cpu.arch or "x86_64"), target),
            target=target,
            today=date.today(),
            foreign=foreign,
        )
        if mirrors:
            _ = self.sources  # a mistyped flag is an error even where no index is asked
        if refresh or request.find_links or any(wish.wheel for wish in self.question.wishes.frameworks):
            from gpurig.jobs.found import found_offers

            self.question = replace(
                self.question, found=found_offers(self.question, self.sources, self.notes, say, refresh=refresh)
            )
        if uncatalogued(self.question.wishes):
            from gpurig.jobs.further import narrowed

            self.question = narrowed(self.question, self.sources, self.notes, self._ask_channel, may_build=installing)
        if not self.question.wishes.frameworks:
            raise _no_framework(request)

    @property
    def sources(self) -> Sources:
        """Read on first use: a plan from the catalog alone needs none of it."""
        if self._sources is None:
            from gpurig.net.settings import load_sources

            request, found = self.question.request, load_sources(self.mirrors, self.offline, self.environment.path)
            self._sources = replace(
                found,
                index=found.mirrors.get("pypi") or request.index or found.index,
                extra_indexes=found.extra_indexes + request.indexes,
                best_match=found.best_match or bool(request.indexes),
            )
        return self._sources

    def plan(self) -> Plan:
        for tries_left in reversed(range(_MOST_CONDA_TRIES)):
            self.choice = choose(self.question, self._ask_channel)
            plan = plan_of(self.question, self.choice)
            if final := self._solved(plan) if plan.route == "conda" else plan:
                return replace(final, findings=(*final.findings, *dict.fromkeys(self.notes)))
            if tries_left == 1:
                self.rule_out(
                    "conda-forge", Finding("package-conflict", "error", "No more of conda-forge's builds were tried.")
                )
        raise AssertionError("conda-forge was ruled out, so the last try cannot have chosen it")

    def rule_out(self, key: str, why: Finding) -> None:
        """`key` is an offer's, or the name of an index."""
        self.question = replace(self.question, ruled_out=self.question.ruled_out | {key: why})

    def _held(self, wishes: Wishes, target: Target) -> Wishes:
        """Add the pins that the environment's other packages put on its frameworks."""
        if target.kind is None:
            return wishes
        asked = {split(text)[0] for text in wishes.further}
        others = [
            (found.name, found.requirements())
            for found in self.environment.distributions()
            if not (
                found.name in asked
                or framework_of(found.name)
                or parent_of(found.name)
                or found.name.startswith(("jax-", "amd-"))
            )
        ]
        held = (
            replace(
                wish,
                held_by={
                    f"The installed {name}": pin
                    for name, lines in others
                    if (pin := _public(demand(lines, wish.framework)))
                },
            )
            for wish in wishes.frameworks
        )
        return replace(wishes, frameworks=tuple(held))

    def _ask_channel(self, framework: str) -> Sequence[Offer]:
        from gpurig.installers import conda
        from gpurig.resolve.offers.conda import channel_names, listed_offers

        if framework not in self._channel:
            try:
                records = conda.listing(channel_names(framework), self.question.arch, self.sources)
            except NetworkError as error:
                summary = f"Whether conda-forge has a better build is unknown. {error}"
                self.notes.append(Finding("download-failed", "warning", summary, fix=error.fix))
                records = []
            self._channel[framework] = listed_offers(framework, records)
        return self._channel[framework]

    def _solved(self, plan: Plan) -> Plan | None:
        """The plan with its conda packages locked. None: they do not solve or fit, and that build is ruled out."""
        from gpurig.fit import fit
        from gpurig.installers import conda

        candidate = self.choice.chosen[0]
        number, action = next((n, s.action) for n, s in enumerate(plan.steps) if isinstance(s.action, InstallConda))
        prefix = self.environment.path if self.question.target.kind else Path(os.devnull)
        try:
            locked = conda.lock(action, prefix, self.sources)
        except NothingFitsError as error:
            problems = [
                replace(
                    error.finding, summary=f"conda-forge cannot put {candidate.offer.title} together for this machine."
                )
            ]
        else:
            cudnn = next((file.version for file in locked if file.name in ("cudnn", "libcudnn")), None)
            needs = replace(candidate.offer.needs[action.platform.python], cudnn=cudnn, cuda=None)
            problems = errors(fit(needs, self.question.machine, gpus=self.choice.gpus).findings)
        if problems:
            self.rule_out(candidate.offer.key, problems[0])
            return None
        return plan.with_action(number, replace(action, locked=locked))


def _public(specifier: str | None) -> str:
    return re.sub(r"\+[\w.]+", "", specifier or "")


def _checked(request: Request, target: Target) -> Request:
    if not request.specs:
        raise InputError("Nothing was asked for.", "Name a framework, as in `gpurig install torch`.")
    if request.blas and target.kind == "venv":
        raise InputError(
            f"--blas needs a conda environment, and {target.path} is a venv.", "Name a new folder with --env."
        )
    if request.python is None:
        return request
    found = re.fullmatch(r"(?:python)?\s*(\d\.\d+)(\.\d+)?", request.python.strip().lower())
    if found is None or found[1] not in projects().pythons:
        known = projects().pythons
        raise InputError(
            f"--python {request.python} is not a Python that gpurig serves.",
            f"Give one from {known[0]} to {known[-1]}.",
        )
    if target.python and short(target.python) != found[1]:
        raise InputError(
            f"{target.path} has Python {target.python}, not {found[1]}.",
            f"Name a new folder with --env, or run `gpurig clone {target.path} --env NEW --python {found[1]}`.",
        )
    return replace(request, python=found[1])


def _no_framework(request: Request) -> InputError:
    names = [split(text)[0] for text in request.specs]
    known = [name for key, row in projects().framework.items() for name in (key, *row.aliases, *row.companions)]
    fix = next(
        filter(None, (did_you_mean(name, known) for name in names)), "Name one, as in `gpurig install torch numpy`."
    )
    return InputError(f"{listed(names[:5])}: none of it is torch, tensorflow or jax, or is known to need one.", fix)
