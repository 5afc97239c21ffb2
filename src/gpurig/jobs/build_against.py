"""An environment's own torch, as the one offer to compile against."""

from msgspec.structs import replace

from gpurig.catalog.files import release_date
from gpurig.host.environment import Environment
from gpurig.jobs.check.environment import installed_torch
from gpurig.model.environment import Package
from gpurig.model.errors import InputError
from gpurig.model.offer import Offer
from gpurig.model.variants import local_variant, variant_of
from gpurig.model.versions import short
from gpurig.resolve.offers.torch import companions_of


def offer_in(environment: Environment) -> Offer:
    """It is judged by its own files, since it may be anyone's build."""
    torch = installed_torch(environment)
    if torch is None or torch.needs.device is None:
        raise InputError(f"The torch in {environment.path} cannot be read.", "Reinstall it, or give --against torch.")
    found = [each for each in environment.distributions() if each.name == "torch"][-1]
    version, labelled = torch.version.partition("+")[0], local_variant(torch.version)
    official = "pytorch" if labelled else "pypi"
    index = "conda-forge" if found.is_from_conda else official if found.came_from(None) else "local"
    package = Package("torch", version, labelled or variant_of(torch.needs), index)
    return Offer(
        route="wheel",
        package=package,
        released=release_date("torch", version),
        needs={short(environment.python_version or ""): replace(torch.needs, glibcxx=None, cxxabi=None)},
        requirements=(f"torch=={torch.version}",),
        companions=companions_of(package),
        in_place=True,
    )
