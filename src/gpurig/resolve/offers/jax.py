"""JAX's wheels: jax and jaxlib, and for a GPU a plugin with its pjrt twin."""

from collections.abc import Callable, Iterator

from msgspec.structs import replace

from gpurig.catalog.files import Release, releases
from gpurig.catalog.frameworks import JaxPlugin, jax_plugins
from gpurig.catalog.known import known
from gpurig.model.environment import Package
from gpurig.model.needs import Device, Needs
from gpurig.model.offer import Offer
from gpurig.model.variants import device_of
from gpurig.model.versions import number, short, within
from gpurig.resolve.offers.common import file_needs, open_cudnn, shared_pins, with_cudnn

Listing = Callable[[str, str], dict[str, Release]]


def offers(device: Device, arch: str, gfx: tuple[str, ...], releases: Listing = releases) -> Iterator[Offer]:
    for jax in releases("jax", arch).values():
        jaxlib = releases("jaxlib", arch).get(jax.version)
        if jaxlib and device == "cpu":
            yield cpu_offer(jax, jaxlib, arch)
        for row in jax_plugins():
            if jaxlib and device_of(row.variant) == device and within(jax.version, row.releases):
                yield from _plugin_offer(cpu_offer(jax, jaxlib, arch), jax, row, arch, releases)


def cpu_offer(jax: Release, jaxlib: Release, arch: str) -> Offer:
    facts = known("jax", jax.version, "cpu", "pypi")
    return Offer(
        route="wheel",
        package=Package("jax", jax.version, "cpu", "pypi"),
        released=jax.released,
        needs={python: own for python, own in file_needs(jaxlib, facts.needs, arch).items() if python in jax.files},
        requirements=(f"jax==={jax.version}", f"jaxlib==={jax.version}"),
        constraints=facts.constraints,
        size=jaxlib.sample.size,
        pins={name: pin for name, pin in shared_pins(jax).items() if name == "numpy"},
    )


def _plugin_offer(cpu: Offer, jax: Release, row: JaxPlugin, arch: str, releases: Listing) -> Iterator[Offer]:
    plugins, twins = releases(f"{row.project}-plugin", arch), releases(f"{row.project}-pjrt", arch)
    # AMD mends a plugin in post-releases.
    version = next((v for v in reversed(plugins) if v.partition(".post")[0] == jax.version and v in twins), None)
    if version is None:
        return
    plugin = plugins[version]
    documented = known("jax", jax.version, row.variant, "pypi").needs
    pins = cpu.pins | (shared_pins(plugin) or shared_pins(jax) if row.extra else {})
    own = file_needs(plugin, documented, arch)
    needs = {
        python: with_cudnn(_joined(host, own[python], documented, arch), pins)
        for python, host in cpu.needs.items()
        if python in own
    }
    parts = (f"{row.project}-plugin==={version}", f"{row.project}-pjrt==={version}")
    rocm = documented.rocm
    yield replace(
        cpu,
        package=replace(cpu.package, variant=row.variant),
        needs=needs,
        requirements=(
            f"jax[{row.extra}]==={jax.version}" if row.extra else cpu.requirements[0],
            cpu.requirements[1],
            *parts,
        ),
        pins=pins,
        open_cudnn=open_cudnn(pins, documented.cuda),
        system_rocm=short(rocm) if rocm else None,
    )


def _joined(jaxlib: Needs, plugin: Needs, documented: Needs, arch: str) -> Needs:
    """XLA compiles most kernels at run time, so the documented targets count, not those of the plugin's few."""
    floors = {
        name: max(filter(None, (getattr(jaxlib, name), getattr(plugin, name))), key=number, default=None)
        for name in ("glibc", "glibcxx", "cxxabi")
    }
    base = documented if arch == "x86_64" else Needs(cpu_arch=arch, device=documented.device, cuda=documented.cuda)
    return replace(base, gfx=plugin.gfx or base.gfx, **floors)
