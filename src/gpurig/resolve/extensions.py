"""What has to be compiled against an offer of torch, and whether it can be for these GPUs."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from gpurig.catalog.known import matches
from gpurig.catalog.recipes import Subject, settings
from gpurig.fit import fit
from gpurig.model.choice import Candidate
from gpurig.model.findings import Finding
from gpurig.model.machine import Gpu
from gpurig.model.offer import ExtensionWheel, Offer
from gpurig.model.request import Wish
from gpurig.model.specifiers import admits
from gpurig.model.variants import device_of, toolkit_of
from gpurig.model.versions import number, short
from gpurig.resolve.beside import Beside
from gpurig.resolve.question import Question
from gpurig.resolve.rank import is_installed
from gpurig.resolve.targets import cuda_target


def extended(found: Beside, offer: Offer, wish: Wish, question: Question, gpus: Sequence[Gpu]) -> Beside:
    """Add the extensions to what the companions and dependents have settled."""
    compiles, wheels, pythons = dict(found.compiles), [], found.pythons
    for name in wish.extensions:
        usable = {python for python in pythons if question.python in (None, python)}
        listed = question.extensions[name].wheels if name in question.extensions else ()
        matching = [wheel for wheel in listed if usable & set(wheel.pythons) and _matches(wheel, offer, question, gpus)]
        if _stays(name, offer, wish, question):
            continue
        if matching:
            wheels.append(matching[0].requirement)
            pythons &= frozenset(matching[0].pythons)
        else:
            compiles[name] = ""
    findings = (*found.findings, *(each for name in compiles for each in obstacles(name, offer, gpus, question.arch)))
    return replace(found, pythons=pythons, compiles=compiles, extensions=tuple(wheels), findings=findings)


def _stays(name: str, offer: Offer, wish: Wish, question: Question) -> bool:
    """Whether it was compiled into the environment, against a torch that stays too."""
    request, have = question.request, question.target.installed.get(name)
    return (
        bool(have and admits(wish.extensions[name], have))
        and question.was_compiled(name)
        and not (request.upgrade or name in request.build.wanted)
        and is_installed(Candidate(offer=offer, verdict="fits"), question.target)
        and (offer.route != "source" or offer.in_place)
    )


def _matches(wheel: ExtensionWheel, offer: Offer, question: Question, gpus: Sequence[Gpu]) -> bool:
    """An extension calls into torch's C++ code, so a wheel that does not name its release cannot be trusted to."""
    needs, variant = wheel.needs, offer.package.variant
    return (
        offer.route == "wheel"
        and short(needs.torch or "") == short(offer.package.version)
        and needs.device == device_of(variant)
        and number(needs.cuda or needs.rocm or "")[:1] == number(toolkit_of(variant) or "")[:1]
        and fit(needs, question.machine, gpus=gpus).verdict == "fits"
    )


def obstacles(name: str, offer: Offer, gpus: Sequence[Gpu], arch: str) -> Iterator[Finding]:
    variant = offer.package.variant
    device, toolkit = device_of(variant) if gpus else "cpu", toolkit_of(variant) or ""
    recipe = settings(Subject(name=name, device=device, torch=offer.package.version))
    if arch != "x86_64":
        yield Finding(
            "no-matching-wheel", "error", f"{name} would have to be compiled, and gpurig has no recipes for {arch}."
        )
    if not gpus and not matches("cpu", recipe.serves):
        yield Finding("gpu-arch-not-in-build", "error", f"{name} has code only for GPUs, and none is to be used.")
    for gpu in gpus:
        if gpu.arch is None:
            fix = 'Give the GPU\'s "arch" in a --machine file.'
            yield Finding("unknown-gpu", "error", f"{name} cannot be compiled for a GPU that is unknown.", fix=fix)
        elif not matches(gpu.arch, recipe.serves):
            yield Finding(
                "gpu-arch-not-in-build", "error", f"{name} has no code for {gpu.label}.", fix=f"Leave out {name}."
            )
        elif device == "cuda" and not cuda_target(gpu.arch, toolkit, recipe.cubins):
            summary = f"{name} needs the nvcc of CUDA {toolkit}, which cannot compile for {gpu.label}."
            yield Finding("gpu-arch-not-in-build", "error", summary)
