"""Choose the GPUs, and the best build of each framework for them."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from gpurig.catalog.gpus import strength
from gpurig.core.choice import Choice, Offer
from gpurig.core.errors import InputError
from gpurig.core.findings import Finding
from gpurig.core.machine import Device, Gpu, Machine
from gpurig.core.needs import local_label
from gpurig.core.request import RequestedFramework
from gpurig.core.versions import number
from gpurig.core.wording import listed
from gpurig.fit.rules import driver_faults, fit, with_driver
from gpurig.resolve import members, system
from gpurig.resolve.candidates import gather_candidates
from gpurig.resolve.judge import Judge
from gpurig.resolve.rank import best_python, best_set, years_behind
from gpurig.resolve.requirements import Inputs
from gpurig.vendors.registry import VENDORS, Vendor, vendor_named, vendor_of

# A weaker GPU is left out where a build for all GPUs would be older by more than this.
_ALL_GPUS_YEARS = 2


class Attempt(Struct, frozen=True):
    choice: Choice
    unlisted: frozenset[str]  # the frameworks for which conda-forge could win, and `Inputs.channel` has no listing


def choose(inputs: Inputs) -> Choice:
    """The best builds among those that the catalog and `inputs` hold."""
    return attempt_choice(inputs).choice


def attempt_choice(inputs: Inputs) -> Attempt:
    """As `choose`, with the listings of conda-forge that could improve the choice."""
    if not inputs.stack.is_searched and any(requested.dependents for requested in inputs.requirements.frameworks):
        inputs = members.add_dependents(inputs)
    device, gpus = select_gpus(inputs)
    for_all = _choose_for(inputs, device, gpus)
    strongest = tuple(gpu for gpu in gpus if gpu.arch == gpus[0].arch)
    if inputs.request.gpus or len(strongest) == len(gpus):
        return for_all
    alone = _choose_for(inputs, device, strongest)
    choice = _leave_out_costly_gpus(inputs, for_all.choice, alone.choice)
    return Attempt(choice, for_all.unlisted | alone.unlisted)


def select_gpus(inputs: Inputs) -> tuple[Device, tuple[Gpu, ...]]:
    """Every discrete GPU of the strongest card's vendor, the strongest first, unless the request narrows that."""
    machine, device = inputs.machine, inputs.requirements.device
    if device == "cpu" or inputs.stack.is_cpu_only:
        return "cpu", ()
    vendor = vendor_of(device)
    if inputs.request.gpus:
        gpus = _find_numbered(machine, inputs.request.gpus, vendor)
    else:
        gpus = _find_usable(machine, vendor)
    if gpus:
        vendor = vendor_named(gpus[0].vendor)
    elif vendor is None and machine.gpus is None:
        vendor = next((each for each in VENDORS if each.rules.driver_version(machine)), None)
    if vendor is None:
        return "cpu", ()
    if not gpus:  # the request or the driver names the vendor of a card that cannot be seen from here
        return vendor.device, (Gpu(vendor=vendor.name),)
    return vendor.device, tuple(sorted(gpus, key=strength, reverse=True))


def gpu_numbers(machine: Machine, gpus: Sequence[Gpu]) -> tuple[int, ...]:
    """The positions of these GPUs in the machine's list, as --gpu takes them."""
    # By identity: in a short machine file, two cards of one model are equal.
    return tuple(position for position, card in enumerate(machine.gpus or ()) if any(card is gpu for gpu in gpus))


def _find_usable(machine: Machine, vendor: Vendor | None) -> tuple[Gpu, ...]:
    if vendor:
        return machine.compute_gpus(vendor.name)
    usable = [gpu for each in VENDORS for gpu in machine.compute_gpus(each.name)]
    if not usable:
        return ()
    return machine.compute_gpus(max(usable, key=strength).vendor or "")


def _find_numbered(machine: Machine, positions: tuple[int, ...], vendor: Vendor | None) -> tuple[Gpu, ...]:
    cards = machine.gpus or ()
    present = listed(f"{position}: {gpu.label}" for position, gpu in enumerate(cards))
    fix = f"This machine has {present or 'no known GPU'}."
    for position in positions:
        if not 0 <= position < len(cards):
            raise InputError(f"There is no GPU {position}.", fix)
        if vendor_named(cards[position].vendor) is None or cards[position].driver == "vfio-pci":
            makers = listed((each.title for each in VENDORS), "or")
            raise InputError(f"GPU {position} is not an {makers} card that this system may use.", fix)
    gpus = tuple(cards[position] for position in dict.fromkeys(positions))
    vendors = {gpu.vendor for gpu in gpus}
    if vendor:
        vendors.add(vendor.name)
    if len(vendors) > 1:
        raise InputError("One environment can use the GPUs of only one vendor.", fix)
    return gpus


def _choose_for(inputs: Inputs, device: Device, gpus: tuple[Gpu, ...]) -> Attempt:
    judge = Judge(inputs, gpus)
    by_framework, unlisted = [], set()
    for requested in inputs.requirements.frameworks:
        gathered = gather_candidates(requested, device, judge)
        by_framework.append([each for each in gathered.candidates if _has_label(each.offer, requested)])
        if gathered.wants_channel and requested.framework not in inputs.channel:
            unlisted.add(requested.framework)
    chosen = best_set(by_framework, keep=None if inputs.request.upgrade else inputs.target)
    considered = tuple(candidate for candidates in by_framework for candidate in candidates)
    choice = Choice(device=device, gpus=gpus, considered=considered)
    if chosen:
        drivers = [candidate.driver for candidate in chosen if candidate.driver]
        driver = max(drivers, key=lambda each: number(each.branch), default=None)
        choice = replace(choice, chosen=chosen, python=best_python(chosen, inputs.machine), driver=driver)
    return Attempt(choice, frozenset(unlisted))


def _has_label(offer: Offer, requested: RequestedFramework) -> bool:
    """A label is a variant's name, or the whole local part of a file's version."""
    if requested.label in (None, offer.package.variant):
        return True
    pin_or_filename = next(iter(offer.requirements), "").rpartition("/")[2].replace("%2B", "+")
    without_tags = pin_or_filename.partition("-cp")[0].partition("-py")[0]
    return local_label(without_tags) == requested.label


def _leave_out_costly_gpus(inputs: Inputs, for_all: Choice, alone: Choice) -> Choice:
    """The choice for all GPUs, unless that costs too much against the choice for the strongest alone."""
    if not for_all.chosen and not alone.chosen:
        return alone  # so that the reason given is the strongest GPU's
    cost = _cost_of_using_all(inputs.machine, for_all, alone)
    if cost is None:
        return for_all
    used = tuple(gpu for gpu in for_all.gpus if gpu in alone.gpus or _also_runs_on(gpu, alone, inputs.machine))
    left_out = listed(gpu.label for gpu in for_all.gpus if gpu not in used)
    summary = f"{left_out} is left out: using it too would {cost}."
    note = Finding("gpu-left-out", "warning", summary, fix="To choose the GPUs yourself, give --gpu N once for each.")
    return replace(alone, gpus=used, findings=(note,))


def _cost_of_using_all(machine: Machine, for_all: Choice, alone: Choice) -> str | None:
    if not alone.chosen:
        return None
    if system.is_downgrade(machine, for_all.driver) and not system.is_downgrade(machine, alone.driver):
        return "need an older driver"
    if not for_all.chosen:
        return "leave no build that fits"
    for shared, own in zip(for_all.chosen, alone.chosen, strict=True):
        if shared.offer.route == "source" and own.offer.route != "source":
            return "need a build from source"
        if years_behind(shared, own) > _ALL_GPUS_YEARS:
            return f"mean {shared.offer.title}, over {_ALL_GPUS_YEARS} years older"
    return None


def _also_runs_on(gpu: Gpu, choice: Choice, machine: Machine) -> bool:
    """Whether the builds for the strongest card happen to run on this one, with the driver that will be there."""
    if choice.driver and (vendor := vendor_of(choice.device)):
        has_driver = vendor.rules.runs_with_driver(machine, gpu, choice.driver)
    else:
        has_driver = not driver_faults(machine, [gpu])
    if not has_driver or any(candidate.override for candidate in choice.chosen):
        return False
    machine = with_driver(machine, choice.driver)
    all_needs = [candidate.offer.needs[choice.python or ""] for candidate in choice.chosen]
    return all(fit(needs, machine, gpus=[gpu]).verdict == "fits" for needs in all_needs)
