"""Which GPUs to serve, and how to hide the others."""

from msgspec import UNSET

from gpurig.catalog.gpus import strength
from gpurig.model.errors import InputError
from gpurig.model.machine import Gpu, Machine
from gpurig.model.needs import DEVICE_OF, VENDOR_OF, Device
from gpurig.model.wording import listed
from gpurig.resolve.question import Question


def select(question: Question) -> tuple[Device, tuple[Gpu, ...]]:
    """Every discrete GPU of the strongest card's vendor, the strongest first, unless the request narrows that."""
    machine, device = question.machine, question.wishes.device
    if device == "cpu":
        return "cpu", ()
    if question.request.gpus:
        gpus = _numbered(machine, question.request.gpus, device)
    else:
        vendors = [VENDOR_OF[device]] if device else list(DEVICE_OF)
        usable = [gpu for vendor in vendors for gpu in machine.compute_gpus(vendor)]
        gpus = machine.compute_gpus(max(usable, key=strength).vendor or "") if usable else ()
    if gpus:
        return DEVICE_OF[gpus[0].vendor or ""], tuple(sorted(gpus, key=strength, reverse=True))
    if device is None and machine.gpus is None and machine.nvidia_version:
        device = "cuda"
    # A GPU build was asked for by name, for a card that cannot be seen from here.
    return (device, (Gpu(vendor=VENDOR_OF[device]),)) if device else ("cpu", ())


def _numbered(machine: Machine, numbers: tuple[int, ...], device: Device | None) -> tuple[Gpu, ...]:
    cards = machine.gpus or ()
    fix = "This machine has " + (listed(f"{n}: {gpu.label}" for n, gpu in enumerate(cards)) or "no known GPU") + "."
    for number in numbers:
        if not 0 <= number < len(cards):
            raise InputError(f"There is no GPU {number}.", fix)
        if cards[number].vendor not in DEVICE_OF or cards[number].driver == "vfio-pci":
            raise InputError(f"GPU {number} is not an NVIDIA or AMD card that this system may use.", fix)
    chosen = tuple(cards[number] for number in dict.fromkeys(numbers))
    if len({gpu.vendor for gpu in chosen} | ({VENDOR_OF[device]} if device else set())) > 1:
        raise InputError("One environment serves one vendor's GPUs.", fix)
    return chosen


def positions(machine: Machine, gpus: tuple[Gpu, ...]) -> tuple[int, ...]:
    # By identity: in a short machine file, two cards of one model are equal.
    return tuple(number for number, card in enumerate(machine.gpus or ()) if any(card is gpu for gpu in gpus))


def visibility(machine: Machine, gpus: tuple[Gpu, ...], *, new_driver: bool) -> dict[str, str]:
    """The variables that leave the runtime only these GPUs; none where it sees no others."""
    if not positions(machine, gpus):
        return {}
    vendor = gpus[0].vendor
    bound = "nvidia" if vendor == "nvidia" else "amdgpu"
    seen = [
        card
        for card in machine.gpus or ()
        if card.vendor == vendor
        and card.driver != "vfio-pci"
        and (
            any(card is gpu for gpu in gpus) or new_driver or (card.driver in (UNSET, bound) and card.kfd is not False)
        )
    ]
    if len(seen) == len(gpus):
        return {}
    kept = [(number, card) for number, card in enumerate(seen) if any(card is gpu for gpu in gpus)]
    numbers = ",".join(str(number) for number, _ in kept)
    if vendor == "amd":
        return {"ROCR_VISIBLE_DEVICES": numbers}
    if all(card.uuid for _, card in kept):
        return {"CUDA_VISIBLE_DEVICES": ",".join(card.uuid or "" for _, card in kept)}
    # CUDA's own order is fastest first; nvidia-smi's, and the machine file's, is the bus's.
    return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": numbers}
