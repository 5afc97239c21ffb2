"""What the offers of all frameworks share."""

from msgspec.structs import replace

from gpurig.catalog.files import Release, installable
from gpurig.catalog.known import overlay
from gpurig.model.needs import Needs
from gpurig.model.offer import Offer
from gpurig.model.specifiers import lowest, split


def file_needs(release: Release, documented: Needs, arch: str) -> dict[str, Needs]:
    """By Python: what was measured, over what is documented. The tables are for x86_64 alone."""
    if arch != "x86_64":
        documented = Needs(cpu_arch=arch, device=documented.device, cuda=documented.cuda)
    found = {}
    for python, file in release.files.items():
        measured = release.measured(python)
        needs = overlay(documented, replace(measured, device=documented.device)) if measured else documented
        found[python] = installable(needs, file.filename)
    return found


def shared_pins(*releases: Release) -> dict[str, str]:
    """Their demands on NumPy, protobuf and NVIDIA's libraries, without those for single Pythons."""
    lines = (split(line) for release in releases for line in release.sample.requires)
    shared = ("numpy", "protobuf", "nvidia-", "cuda-toolkit")
    return {name: pin for name, pin, marker in lines if name.startswith(shared) and pin and "python" not in marker}


def cudnn_pin(pins: dict[str, str], cuda: str | None) -> tuple[str, str] | None:
    name = f"nvidia-cudnn-cu{(cuda or '').partition('.')[0]}"
    return (name, pins[name]) if name in pins else None


def with_cudnn(needs: Needs, pins: dict[str, str]) -> Needs:
    """The oldest cuDNN that its requirements admit is the one that decides which GPUs it can serve."""
    pin = cudnn_pin(pins, needs.cuda)
    return replace(needs, cudnn=lowest(pin[1]) or needs.cudnn) if pin else needs


def open_cudnn(pins: dict[str, str], cuda: str | None) -> str | None:
    pin = cudnn_pin(pins, cuda)
    return pin[0] if pin and "==" not in pin[1] else None


def device_extras(gfx: tuple[str, ...]) -> str:
    """AMD's builds come in parts, with an extra for each target."""
    return f"[{','.join(f'device-{target}' for target in gfx) or 'device-all'}]"


def for_targets(offer: Offer, gfx: tuple[str, ...]) -> Offer:
    """An offer that was made before the GPUs were chosen, with the kernels of these alone."""

    def narrowed(line: str) -> str:
        return line.replace(device_extras(()), device_extras(gfx))

    companions = {
        name: tuple(replace(each, requirement=narrowed(each.requirement)) for each in found)
        for name, found in offer.companions.items()
    }
    return replace(offer, requirements=tuple(map(narrowed, offer.requirements)), companions=companions)


def hashes(release: Release) -> tuple[str, ...]:
    return tuple(file.sha256 for file in release.files.values() if file.sha256)
