"""Verify an environment, whoever made it."""

from gpurig.host.environment import Environment
from gpurig.model.actions import Verify
from gpurig.model.errors import InputError
from gpurig.model.machine import Machine
from gpurig.model.needs import DEVICE_OF, Device
from gpurig.model.verification import Verification
from gpurig.verification.verify import TIMEOUT, frameworks_in, verify


def verify_environment(
    environment: Environment,
    machine: Machine,
    *,
    foreign: bool = False,
    device: Device | None = None,
    timeout: float | None = None,
) -> Verification:
    wanted = what_to_verify(environment.require(), machine, device, foreign=foreign)
    if not wanted.frameworks:
        raise InputError(f"{environment.path} has no torch, tensorflow or jax.", "Install one with `gpurig install`.")
    return verify(environment, wanted, machine, timeout or TIMEOUT)


def what_to_verify(
    environment: Environment, machine: Machine, device: Device | None = None, *, foreign: bool = False
) -> Verify:
    """A GPU must answer where the machine has one or the environment was made for one, unless the CPU was asked for."""
    record = environment.record()
    present = next((own for vendor, own in DEVICE_OF.items() if machine.compute_gpus(vendor)), None)
    device = device or (record.device if record else present) or "cpu"
    return Verify(
        device=device,
        gpus=record.gpus if record else 0,
        frameworks=frameworks_in(environment),
        unverified="it is on another machine" if foreign and device != "cpu" else None,
    )
