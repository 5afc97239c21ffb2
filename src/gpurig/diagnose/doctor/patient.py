"""What is examined: a machine, and perhaps one environment on it."""

from pathlib import Path

from msgspec import Struct, field

from gpurig.host.environment import Distribution, Environment, distributions_in
from gpurig.host.files import Files
from gpurig.model.machine import Gpu, Machine
from gpurig.model.needs import DEVICE_OF, VENDOR_OF, Needs


class Surveyed(Environment, frozen=True, kw_only=True):
    """An environment as its own Python sees it: PYTHONPATH, ~/.local and the system's packages included."""

    interpreter: Path
    version: str
    folders: tuple[Path, ...]  # sys.path
    glibc: str | None = None
    hooked: bool = False  # gpurig's start-up hook ran
    variables: dict[str, str] = field(default_factory=dict)  # those that starting it added or changed

    @property
    def python(self) -> Path:
        return self.interpreter

    @property
    def python_version(self) -> str:
        return self.version

    def every_distribution(self) -> list[Distribution]:
        return [found for folder in self.folders for found in distributions_in(folder)]

    def distributions(self) -> list[Distribution]:
        """Of each name, those in the first folder that has it: the others are never imported."""
        first: dict[str, Path] = {}
        every = self.every_distribution()
        return [found for found in every if first.setdefault(found.name, found.info.parent) == found.info.parent]

    def owns(self, found: Distribution) -> bool:
        """Whether a change to this environment would reach it."""
        return self.kind is not None and found.info.parent == self.site_packages.resolve()


class Patient(Struct, kw_only=True):
    machine: Machine
    files: Files | None = None  # None: the machine is only described
    variables: dict[str, str] = {}  # as a program would find them; none where that is unknown
    environment: Surveyed | None = None
    installed: dict[str, Distribution] = {}
    builds: dict[str, Needs] = {}  # by framework

    @property
    def live(self) -> bool:
        return self.files is not None and self.files.live

    @property
    def gpus(self) -> list[Gpu]:
        """Those that matter, the strongest first: the installed build's vendor's, else the strongest card's."""
        built_for = [VENDOR_OF[needs.device] for needs in self.builds.values() if needs.device in VENDOR_OF]
        for vendors in (built_for, DEVICE_OF):
            if cards := [gpu for vendor in vendors for gpu in self.machine.compute_gpus(vendor)]:
                from gpurig.catalog.gpus import strength

                return sorted(
                    self.machine.compute_gpus(max(cards, key=strength).vendor or ""), key=lambda g: -strength(g)
                )
        return []

    @property
    def vendor(self) -> str | None:
        return next((gpu.vendor for gpu in self.gpus), None)

    def build_for(self, device: str) -> Needs | None:
        return next((needs for needs in self.builds.values() if needs.device == device), None)
