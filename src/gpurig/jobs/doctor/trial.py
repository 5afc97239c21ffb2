"""Import each framework and compute with it, in children that may crash or hang."""

import os
import re
import tempfile
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from gpurig.catalog.projects import projects
from gpurig.diagnose.doctor import loader
from gpurig.diagnose.doctor.origins import set_in
from gpurig.diagnose.doctor.patient import Patient, Surveyed
from gpurig.diagnose.doctor.problem import Problem, Repair
from gpurig.diagnose.doctor.ranking import VAGUE
from gpurig.diagnose.doctor.roles import may_change
from gpurig.diagnose.logs import explain_text
from gpurig.jobs.doctor.builds import BUILD_FAULTS, with_another_build
from gpurig.model.actions import Verify
from gpurig.model.findings import Finding, errors
from gpurig.model.needs import Device
from gpurig.model.verification import DeviceResult
from gpurig.verification import verdict
from gpurig.verification.child import Run, run_payload
from gpurig.verification.verify import TIMEOUT, verify

_IMPORTING = 180.0  # seconds
# Each runtime's own switch for its debug log: HIP, the ROCm thunk, libcuda from 12.9, TensorFlow and XLA, JAX.
_DEBUG = {
    "AMD_LOG_LEVEL": "3", "HSAKMT_DEBUG_LEVEL": "7", "CUDA_LOG_FILE": "stderr",
    "TF_CPP_MIN_LOG_LEVEL": "0", "TF_CPP_VMODULE": "dso_loader=1", "JAX_LOGGING_LEVEL": "DEBUG",
}  # fmt: skip
_DEBUG_LINES = 200


class Trial(Struct):
    problems: list[Problem] = []
    results: tuple[DeviceResult, ...] = ()
    debug_log: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        return bool(self.results) and not errors(self.problems)


class Trying:
    def __init__(self, patient: Patient, framework: str, device: Device, timeout: float | None) -> None:
        assert patient.environment
        self.patient, self.framework, self.device, self.timeout = patient, framework, device, timeout
        self.environment: Surveyed = patient.environment
        self.companions = [name for name in projects().framework[framework].companions if name in patient.installed]

    def run(self) -> Trial:
        with tempfile.TemporaryDirectory(prefix="gpurig-") as folder:
            run = self._import({"LD_DEBUG": "libs", "LD_DEBUG_OUTPUT": f"{folder}/trace"})
            trace = "".join(path.read_text(errors="replace") for path in Path(folder).iterdir())
        trial = Trial(list(loader.shadows(self.patient, self.framework, trace)))
        if failures := self._failures(run):
            if not run.result.timed_out:
                self._try_unshadowed(trial, on_import=True)
            trial.problems += [replace(self._symptom(failure), on_import=True) for failure in failures]
            return trial
        record = self.environment.record()
        wanted = Verify(device=self.device, gpus=record.gpus if record else 0, frameworks=(self.framework,))
        outcome = verify(self.environment, wanted, self.patient.machine, self.timeout or TIMEOUT)
        trial.results, findings = outcome.results, list(outcome.findings)
        if errors(findings) and not any(finding.cause == "computation-hung" for finding in findings):
            self._try_unshadowed(trial, on_import=False)
            if not outcome.results and self.device != "cpu" and findings[0].cause not in BUILD_FAULTS:
                trial.debug_log, findings[0] = self._debugged(findings[0])
        trial.problems += map(self._symptom, findings)
        return trial

    def _import(self, variables: dict[str, str]) -> Run:
        timeout = self.timeout or _IMPORTING
        arguments = [self.framework, self.companions, timeout * 0.8]
        return run_payload(self.environment, "imports", arguments, timeout, variables)

    def _compute(self, variables: dict[str, str]) -> Run:
        arguments = [self.device != "cpu", 0, self.companions]
        return run_payload(self.environment, f"verify_{self.framework}", arguments, self.timeout or TIMEOUT, variables)

    def _failures(self, run: Run, on_gpu: bool = False) -> list[Finding]:
        found = list(verdict.findings(run, self.framework, on_gpu, self.patient.machine))
        if found and run.result.code < 0:
            # faulthandler's dump, innermost first
            frames = re.findall(r'(?m)^  File "(/[^"]+)", line (\d+) in ', run.result.stderr)
            place = [f"It stopped in {path}, line {line}." for path, line in frames if "/importlib/" not in path][:1]
            said = [line for line in found[-1].evidence if not re.match(r'\s*(File "|Thread 0x|Timeout \()', line)]
            found[-1] = replace(found[-1], evidence=(*said, *place))
        return found

    def _try_unshadowed(self, trial: Trial, *, on_import: bool) -> None:
        """If the failure goes away without the loader's variables, they are its cause, whatever the message says."""
        names = [name for name in loader.SEARCH_VARIABLES if os.environ.get(name)]
        without = dict.fromkeys(names, "")
        if not names or self._failures(*self._again(without, on_import)):
            return
        proof = f"Without {' and '.join(names)}, {self.framework} works."
        if trial.problems:
            first = trial.problems[0]
            trial.problems[0] = replace(first, severity="error", evidence=(*first.evidence, proof), basis="proof")
            return
        settings = [line for name in names for line in (f"{name}={os.environ[name]}", *set_in(self.patient, name))]
        summary = f"A library from {' or '.join(names)} breaks {self.framework}."
        fix = f"Run `unset {' '.join(names)}`, or take out the entry that holds it."
        proven = Problem("library-shadowed", "error", summary, (*settings, proof), fix, basis="proof")
        trial.problems.append(replace(proven, framework=self.framework))

    def _again(self, variables: dict[str, str], on_import: bool) -> tuple[Run, bool]:
        return (self._import(variables), False) if on_import else (self._compute(variables), self.device != "cpu")

    def _debugged(self, failure: Finding) -> tuple[tuple[str, ...], Finding]:
        """The GPU is invisible: the runtime's own log may say why."""
        result = self._compute(_DEBUG).result
        text = f"{result.stdout}\n{result.stderr}"
        log = tuple(line[:400] for line in text.splitlines() if line.strip())[-_DEBUG_LINES:]
        said = [found for found in errors(explain_text(text, self.patient.machine)) if not Problem.of(found).rivals]
        if said and (failure.cause in VAGUE or Problem.of(failure).rivals):
            return log, replace(said[0], summary=f"{self.framework} finds no GPU. {said[0].summary}")
        return log, failure

    def _symptom(self, finding: Finding) -> Problem:
        repair = with_another_build(self.patient, finding, self.framework).repair
        if finding.cause == "companion-mismatch":
            named = [name for name in self.companions if name in finding.summary and may_change(self.patient, name)]
            repair = Repair(companions=tuple(named))
        elif finding.cause in ("library-not-found", "toolkit-not-found") and may_change(self.patient, self.framework):
            repair = Repair(complete=(self.framework,))
        return Problem.of(finding, "symptom", self.framework, repair)
