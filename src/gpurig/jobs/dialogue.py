"""How a job talks to whoever started it."""

from gpurig.model.errors import ConsentError
from gpurig.model.machine import Machine
from gpurig.model.plan import Plan


class Dialogue:
    """The library's: silent, and with consent given by the call itself. The command line overrides it."""

    can_consent = True

    def say(self, text: str) -> None:
        """Progress."""

    def show(self, plan: Plan, machine: Machine | None) -> None:
        """A plan that is about to be carried out."""

    def confirm(self, question: str) -> bool:
        return True

    def require(self, question: str) -> None:
        if not self.can_consent:
            raise ConsentError("There is no terminal to ask for consent.", "Add --yes.")
        if not self.confirm(question):
            raise ConsentError("Nothing was changed.")
