"""Wheels that the user brings, judged by what was read from them."""

import re
from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from gpurig.catalog.files import installable, pythons_of, release_date
from gpurig.catalog.known import known
from gpurig.catalog.projects import framework_of, projects
from gpurig.model.environment import Package
from gpurig.model.needs import Needs
from gpurig.model.offer import Companion, Offer
from gpurig.model.rows import IndexFile
from gpurig.model.specifiers import admits, demand
from gpurig.model.variants import local_variant, variant_of
from gpurig.model.versions import build_number, short, within
from gpurig.resolve.offers import wheel_offers

# Its build tag is the key of the build.
_BUILT_BY_GPURIG = re.compile(r"-0[0-9a-f]{12}-")


class LocalWheel(Struct, frozen=True):
    name: str
    url: str
    file: IndexFile

    @property
    def needs(self) -> Needs:
        return installable(self.file.needs or Needs(), self.file.filename)

    @property
    def version(self) -> str:
        return self.file.version.partition("+")[0]

    @property
    def pythons(self) -> tuple[str, ...]:
        """Those that both its name and its code allow."""
        real = self.needs.python
        return tuple(python for python in pythons_of(self.file.filename) if not real or within(python, real))


def local_offers(wheels: Sequence[LocalWheel], arch: str) -> Iterator[Offer]:
    wheels = sorted(wheels, key=lambda wheel: build_number(wheel.file.filename), reverse=True)
    for wheel in wheels:
        if framework := framework_of(wheel.name):
            offer = _offer(framework, wheel, wheels, arch)
            if _BUILT_BY_GPURIG.search(wheel.file.filename):
                from gpurig.resolve.offers.source import as_built_elsewhere

                offer = as_built_elsewhere(offer, wheel.needs)
            yield offer


def _offer(framework: str, wheel: LocalWheel, beside: Sequence[LocalWheel], arch: str) -> Offer:
    needs = wheel.needs
    variant = local_variant(wheel.file.version) or variant_of(needs)
    package = Package(framework, wheel.version, variant, "local", None if wheel.name == framework else wheel.name)
    facts = known(framework, wheel.version, variant, "pypi")
    # The libraries of the official build serve a stranger's too, where it was made with the same CUDA.
    parts = 2 if facts.libraries else 1  # from CUDA 11.1 on, a soname holds only the major version
    same_cuda = bool(needs.cuda) and short(needs.cuda or "", parts) == short(facts.needs.cuda or "", parts)
    extra = f"[{facts.extra}]" if facts.extra and same_cuda else ""
    lacks_rocm = (
        needs.device == "rocm" and needs.rocm and any(name.startswith("libamdhip64") for name in needs.libraries)
    )
    on_pip_rocm = demand(wheel.file.requires, "rocm", arch) is not None
    return Offer(
        route="wheel",
        package=package,
        released=release_date(framework, wheel.version),
        needs=dict.fromkeys(pythons_of(wheel.file.filename), needs),
        requirements=(f"{wheel.name}{extra} @ {wheel.url}", *(facts.wheels if same_cuda else ())),
        constraints=facts.constraints,
        companions={
            name: _companions(name, package, beside, arch) for name in projects().framework[framework].companions
        },
        size=wheel.file.size,
        libraries=facts.libraries if same_cuda else (),
        preloads=framework == "tensorflow" and needs.device == "cuda",
        system_rocm=short(needs.rocm or "") if lacks_rocm and not on_pip_rocm else None,
        caveats=("Which CPU instructions it needs is unknown.",)
        if facts.needs.cpu_flags and not needs.cpu_flags
        else (),
    )


def _companions(name: str, torch: Package, beside: Sequence[LocalWheel], arch: str) -> tuple[Companion, ...]:
    """Those that lie beside it, else the official ones of the same variant on PyPI."""
    own = tuple(
        Companion(replace(torch, name=name, version=wheel.version), f"{name} @ {wheel.url}", wheel.pythons)
        for wheel in beside
        if wheel.name == name
        and admits((demand(wheel.file.requires, "torch", arch) or "").partition("+")[0], torch.version)
        and local_variant(wheel.file.version) in (None, torch.variant)
    )
    twins = (offer for offer in wheel_offers("torch", "cuda", arch) if offer.package == replace(torch, index="pypi"))
    return own or next((offer.companions[name] for offer in twins), ())
