"""A finding, with how it is known and what would mend it."""

import re
from typing import Literal

from msgspec import Struct
from msgspec.structs import astuple

from gpurig.model.findings import Finding

# fact: read off the machine. forecast: what should fail, until a computation says otherwise.
# symptom: a failure that was seen, and may only follow from one of the others. proof: without it, the failure ends.
Basis = Literal["fact", "forecast", "symptom", "proof"]


class Repair(Struct, frozen=True, kw_only=True):
    """What `doctor --fix` is to do. The framework stays as it is, unless `changes_the_build`."""

    system: tuple[str, ...] = ()  # the causes to mend as root
    kernel: str = ""  # and the kernel that they are about, if not the running one
    replace: tuple[str, ...] = ()  # frameworks whose build does not run here
    complete: tuple[str, ...] = ()  # frameworks that lack libraries or variables
    restore: bool = False  # go back to the builds in the environment's record
    configure: bool = False  # write the start-up hook again
    companions: tuple[str, ...] = ()  # to be matched to their framework
    pins: tuple[str, ...] = ()  # requirements on other packages
    reinstall: tuple[str, ...] = ()  # distributions whose files are wrong, whatever their version says

    def __or__(self, other: "Repair") -> "Repair":
        both = zip(self.__struct_fields__, astuple(self), astuple(other), strict=True)
        joined = {name: tuple(dict.fromkeys(a + b)) if isinstance(a, tuple) else a or b for name, a, b in both}
        return Repair(**joined)  # type: ignore[arg-type]

    @property
    def changes_the_build(self) -> bool:
        return bool(self.replace or self.complete or self.restore)

    def __bool__(self) -> bool:
        return any(astuple(self))


class Problem(Finding, frozen=True, kw_only=True):
    basis: Basis = "fact"
    framework: str | None = None  # the one that it is about, if it is about one
    repair: Repair = Repair()
    on_import: bool = False  # a symptom that appeared before any GPU was asked for

    @classmethod
    def of(
        cls, finding: Finding, basis: Basis = "fact", framework: str | None = None, repair: Repair | None = None
    ) -> "Problem":
        return cls(*astuple(finding)[:5], basis=basis, framework=framework, repair=repair or Repair())

    @property
    def rivals(self) -> list[str]:
        """The other causes that a log's finding lists in its fix."""
        return re.findall(r"(?m)^ +\d+\. .*? \[([\w-]+)\]\.", self.fix)

    @property
    def finding(self) -> Finding:
        return Finding(*astuple(self)[:5])


def as_root(finding: Finding) -> Problem:
    """A problem that the system's recipes can mend."""
    return Problem.of(finding, repair=Repair(system=(finding.cause,)))
