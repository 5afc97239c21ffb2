"""What a step does outside the environment, as data."""

from gpurig.model.actions import Action


class Reboot(Action, frozen=True, kw_only=True, tag="reboot"):
    """Pause until the machine has been started anew."""


SystemAction = Reboot
