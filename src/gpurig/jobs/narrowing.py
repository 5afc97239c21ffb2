"""Let further packages narrow the choice, even where they are all that was named."""

from msgspec.structs import replace

from gpurig.catalog.projects import projects
from gpurig.jobs.pulled_in import pulled_in
from gpurig.model.choice import Choice
from gpurig.model.errors import NetworkError, NothingFitsError
from gpurig.model.findings import Finding
from gpurig.model.sources import Sources
from gpurig.model.specifiers import split
from gpurig.model.versions import number
from gpurig.model.wording import listed
from gpurig.planning.environment import platform_of
from gpurig.resolve.candidates import AskChannel
from gpurig.resolve.choose import choose
from gpurig.resolve.question import Question
from gpurig.resolve.wishes import uncatalogued, with_pulled_in


def narrowed(
    question: Question, sources: Sources, notes: list[Finding], ask_channel: AskChannel, *, may_build: bool
) -> Question:
    """A plan runs no package's build script, so without `may_build` only wheels are looked at."""
    names = [split(text)[0] or text for text in uncatalogued(question.wishes)]
    holder = listed(names if len(names) <= 3 else [*names[:2], "the others"])
    sources = replace(sources, find_links=(*sources.find_links, *question.request.find_links))
    try:
        for _ in range(len(projects().framework) + 1):
            choice = choose(question, ask_channel) if question.wishes.frameworks else Choice(device="cpu")
            if question.wishes.frameworks and not choice.chosen:
                break
            needed, python = _needed(question, choice, sources, may_build)
            if wider := needed.keys() - set(question.wishes.order):
                question = replace(
                    question, wishes=with_pulled_in(question.wishes, dict.fromkeys(sorted(wider), ""), holder)
                )
                continue
            chosen = {c.offer.package.name: number(c.offer.package.version)[:3] for c in choice.chosen}
            moved = {
                name: version for name, version in needed.items() if name in chosen and number(version) != chosen[name]
            }
            request = (
                replace(question.request, python=python)
                if python != choice.python and choice.chosen
                else question.request
            )
            return replace(question, wishes=with_pulled_in(question.wishes, moved, holder), request=request)
    except (NetworkError, NothingFitsError) as error:
        unread = isinstance(error, NetworkError) or "no usable wheels" in " ".join(" ".join(error.evidence).split())
        if (
            may_build
            or not unread
            or (not question.wishes.frameworks and isinstance(error, NetworkError) and not sources.offline)
        ):
            raise
        summary = f"What {holder} asks of the framework is unknown until `install` resolves it. {error}"
        notes.append(Finding("assumption", "note", summary))
    return question


def _needed(question: Question, choice: Choice, sources: Sources, may_build: bool) -> tuple[dict[str, str], str]:
    """What the packages pull in, and the Python with which they do. Older releases are tried before newer ones."""
    platform = platform_of(question, choice)
    usable = [c for c in choice.considered if c.verdict != "fails"]
    ceiling = {c.offer.package.name: number(c.offer.package.version) for c in choice.chosen}
    pythons = [platform.python]
    if question.python is None:
        others = {python for c in usable for python in c.pythons} or set(projects().pythons)
        pythons += sorted(
            (python for python in others if number(python) < number(platform.python)), key=number, reverse=True
        )
    first_failure: NothingFitsError | None = None
    for python in pythons:
        fitting = [c.offer.package for c in usable if python in c.pythons]
        for pool in dict.fromkeys((tuple(p for p in fitting if number(p.version) <= ceiling[p.name]), tuple(fitting))):
            allowed = {name: [package.version for package in pool if package.name == name] for name in ceiling}
            try:
                wishes = question.wishes
                return pulled_in(
                    wishes.further,
                    wishes.constraints,
                    allowed,
                    replace(platform, python=python),
                    sources,
                    may_build=may_build,
                ), python
            except NothingFitsError as error:
                first_failure = first_failure or error
    assert first_failure
    raise first_failure
