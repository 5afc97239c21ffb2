"""Walk the stack from the card up to a real computation."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from gpurig.diagnose.doctor.patient import Patient
from gpurig.diagnose.doctor.problem import Problem, Repair
from gpurig.host.files import Files
from gpurig.jobs.doctor.layers import Check, environment_checks, paste_checks, system_checks
from gpurig.jobs.doctor.survey import environment_named, survey
from gpurig.jobs.machine import load_machine
from gpurig.model.errors import GpurigError
from gpurig.model.findings import Report, errors
from gpurig.model.needs import DEVICE_OF, Device
from gpurig.model.verification import DeviceResult


class Subject(Struct, frozen=True, kw_only=True):
    """What to examine, as the options of those names give it."""

    env: str | Path | None = None
    machine_files: Sequence[Path] = ()
    root: Path | None = None
    timeout: float | None = None

    @property
    def foreign(self) -> bool:
        return bool(self.machine_files or self.root)


class Diagnosis(Report, frozen=True, kw_only=True):
    environment: str | None = None
    examined: tuple[str, ...] = ()  # the layers, from the bottom
    results: tuple[DeviceResult, ...] = ()
    debug_log: tuple[str, ...] = ()  # the runtime's own, where it saw no GPU
    fixable: bool = False  # --fix has something to do
    journals: tuple[str, ...] = ()  # the runs in `gpurig history` that --fix made
    report: tuple[str, ...] = ()  # the files that --report wrote


class Examination:
    def __init__(self, subject: Subject, say: Callable[[str], None] = lambda text: None) -> None:
        self.subject, self.say = subject, say
        self.patient = Patient(
            machine=load_machine(subject.machine_files, subject.root),
            files=Files(subject.root) if subject.root or not subject.foreign else None,
            variables={} if subject.foreign else dict(os.environ),
        )
        # This folder's environment says nothing about another machine, unless it is named.
        self.environment = None if subject.foreign and subject.env is None else environment_named(subject.env)
        self.problems: list[Problem] = []
        self._examined: list[str] = []
        self._proven: set[str | None] = set()
        self._results: list[DeviceResult] = []
        self._debug_log: list[str] = []
        self._cuda_started = False
        self._walk()
        if self.problems:
            self._conclude()

    @property
    def repair(self) -> Repair:
        wanted = Repair()
        for problem in self.problems:
            wanted |= problem.repair if problem.severity != "note" else Repair()
        return wanted

    @property
    def diagnosis(self) -> Diagnosis:
        return Diagnosis(
            findings=tuple(problem.finding for problem in self.problems),
            environment=str(self.environment.path) if self.environment else None,
            examined=tuple(self._examined),
            results=tuple(self._results),
            debug_log=tuple(self._debug_log),
            fixable=bool(self.repair) and self._can_fix,
        )

    @property
    def _can_fix(self) -> bool:
        return bool(self.patient.files or self.environment)

    def _walk(self) -> None:
        # What is installed says which GPUs matter, so it is read first. Its faults still rank above the machine's.
        pasted = list(paste_checks(self.patient, self.subject.machine_files, versions=not self.environment))
        if self.environment:
            self._look("the environment", self._read_environment)
        first, self.problems = self.problems, []
        for layer, check in system_checks(self.patient):
            self._look(layer, check)
        self.problems += first
        for layer, check in environment_checks(self.patient) if self.patient.environment else ():
            self._look(layer, check)
        if self.patient.live and (self.patient.vendor == "nvidia" or self.patient.build_for("cuda")):
            self._look("the CUDA runtime", self._ask_cuda)
        for framework in self.patient.builds if self.patient.environment else ():
            self._look(f"a computation with {framework}", partial(self._try, framework))
        for layer, check in pasted:
            self._look(layer, check)
        self._look("what is unknown", self._unknowns, listed=False)

    def _look(self, layer: str, check: Check, *, listed: bool = True) -> None:
        """A check that crashes is a result, and the others still run."""
        self._examined += [layer] * listed
        try:
            for problem in check(self.patient):
                self.problems.append(problem)
        except GpurigError as error:
            self.problems.append(Problem.of(replace(error.finding, severity="warning")))
        except Exception as error:
            if os.environ.get("GPURIG_DEBUG"):
                raise
            fix = "Unless a file is closed to you, please report this, with the traceback that GPURIG_DEBUG=1 prints."
            summary = f"The check of {layer} crashed, so its state is unknown."
            self.problems.append(
                Problem("check-failed", "warning", summary, (f"{type(error).__name__}: {error}",), fix)
            )

    def _read_environment(self, patient: Patient) -> Iterator[Problem]:
        assert self.environment
        found = survey(self.environment, patient.machine, self.subject.timeout)
        if isinstance(found, Problem):
            yield found
            return
        patient.environment = found
        patient.installed = {distribution.name: distribution for distribution in found.distributions()}
        patient.variables |= found.variables
        if patient.live and found.glibc:  # this Python may run on another glibc than gpurig's
            patient.machine = replace(patient.machine, os=replace(patient.machine.os, glibc=found.glibc))
        from gpurig.catalog.projects import framework_of

        if any(map(framework_of, patient.installed)):
            from gpurig.jobs.doctor.builds import frameworks

            self.say(f"Reading {found.path}")
            patient.builds = frameworks(patient)

    def _ask_cuda(self, patient: Patient) -> list[Problem]:
        from gpurig.jobs.doctor.runtime import ask_cuda

        answer = ask_cuda(patient, self.subject.timeout)
        self._cuda_started = answer.started
        self._proven |= {None} if answer.started and not patient.builds else set()
        return answer.problems

    def _try(self, framework: str, patient: Patient) -> Iterator[Problem]:
        from gpurig.jobs.doctor.builds import wants_the_cpu
        from gpurig.jobs.doctor.trial import Trying

        device = self._device()
        self.say(f"Computing with {framework} on the {'CPU' if device == 'cpu' else 'GPU'}")
        trial = Trying(patient, framework, device, self.subject.timeout).run()
        self._results += trial.results
        self._debug_log += trial.debug_log
        yield from trial.problems
        if trial.passed and patient.live and (device != "cpu" or wants_the_cpu(patient) or not patient.gpus):
            self._proven |= {framework, *([None] if device != "cpu" else [])}

    def _device(self) -> Device:
        from gpurig.jobs.doctor.builds import wants_the_cpu

        # Kernels for another generation can hang the GPU until the next boot.
        unsafe = any(problem.cause == "bad-gfx-override" for problem in errors(self.problems))
        if not self.patient.live or unsafe or (self.patient.gpus and wants_the_cpu(self.patient)):
            return "cpu"
        return DEVICE_OF.get(self.patient.vendor or "") or ("cuda" if self._cuda_started else "cpu")

    def _unknowns(self, patient: Patient) -> Iterator[Problem]:
        if not patient.live:
            from gpurig.diagnose.doctor.pasted import assumptions

            yield from assumptions(patient)
        elif patient.machine.gpus is None and not self._cuda_started:
            yield Problem("assumption", "note", "Whether this machine has a GPU cannot be seen from here.")
        if passed := [gpu.label for gpu in patient.machine.gpus or () if gpu.driver == "vfio-pci"]:
            yield Problem("no-gpu", "note", f"{passed[0]} is set aside for virtual machines (vfio-pci).")
        record = patient.environment.record() if patient.environment and patient.live else None
        if record and record.device != "cpu" and not patient.gpus and not self._cuda_started:
            summary = "This environment was made for a GPU, and none is here, so only the CPU was tried."
            yield Problem("gpu-unverified", "note", summary, fix="Run `gpurig doctor` where the GPU is.")

    def _conclude(self) -> None:
        from gpurig.diagnose.doctor.ranking import rank
        from gpurig.jobs.doctor.advice import advised

        machine, ranked = self.patient.machine, rank(self.problems, self._proven)
        self.problems = [advised(problem, machine, self.subject.root, can_fix=self._can_fix) for problem in ranked]
