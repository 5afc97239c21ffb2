"""Start NVIDIA's driver library in a child, without any framework."""

import sys
from pathlib import Path

from msgspec import Struct

from gpurig.catalog import cuda
from gpurig.diagnose.doctor.patient import Patient, Surveyed
from gpurig.diagnose.doctor.problem import Problem
from gpurig.model.findings import Finding, errors
from gpurig.model.versions import older
from gpurig.verification.child import run_payload

_PATIENCE = 60.0  # seconds; without persistence mode, eight GPUs take a while


class Answer(Struct):
    started: bool = False
    problems: list[Problem] = []


def ask_cuda(patient: Patient, timeout: float | None) -> Answer:
    python = patient.environment or Surveyed(
        Path(sys.prefix), interpreter=Path(sys.executable), version="3", folders=()
    )
    run = run_payload(python, "ask_cuda", [], min(timeout or _PATIENCE, _PATIENCE), {"CUDA_LOG_FILE": "stderr"})
    events = {event["event"]: event for event in run.events}
    loaded, started = events.get("loaded"), events.get("started", {})
    if loaded is None or (patient.vendor != "nvidia" and started.get("code") != 0):
        return Answer()  # a library that outlived its card, or a stub
    level = f"{loaded['version'] // 1000}.{loaded['version'] % 1000 // 10}"
    problems = _too_old(patient, level, loaded["path"]) if loaded["version"] and patient.builds else []
    if started.get("code") != 0 and patient.vendor == "nvidia":
        from gpurig.diagnose.logs import explain_text

        answer = f"cuInit: {started['name'] or 'error'} ({started['code']})" if started else "cuInit did not return"
        summary, evidence = "NVIDIA's driver does not start.", (f"{loaded['path']}: {answer}", *run.result.tail(3))
        said = errors(explain_text(f"{run.result.stderr}\n{answer}", patient.machine))
        fix = "Read `sudo dmesg | grep -iE 'NVRM|Xid'`, and reboot."
        found = said[0] if said else Finding("gpu-fault", "error", "", fix=fix)
        problems.append(
            Problem(found.cause, "error", f"{summary} {found.summary}".strip(), evidence, found.fix, basis="symptom")
        )
    return Answer(started.get("code") == 0, problems)


def _too_old(patient: Patient, level: str, path: str) -> list[Problem]:
    """Where the kernel module's version is known and agrees, the judge has said so already."""
    from gpurig.jobs.doctor.builds import with_another_build

    offered, problems = cuda.toolkit(level), []
    for framework, needs in patient.builds.items():
        needed = cuda.toolkit(needs.cuda) if needs.device == "cuda" and needs.cuda else None
        if needed and older(level, needed.version) and (offered is None or older(offered.paired, needed.minimum)):
            summary = f"{framework} needs CUDA {needed.version}; the libcuda that it loads ends at {level}."
            finding = Finding("driver-too-old", "error", summary, (path,))
            if not older(patient.machine.nvidia_version or needed.minimum, needed.minimum):
                problems.append(with_another_build(patient, finding, framework))
    return problems
