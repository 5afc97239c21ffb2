"""Verify every framework of an environment on every GPU."""

from gpurig.catalog.projects import framework_of, parent_of, projects
from gpurig.host.environment import Environment
from gpurig.model.actions import Verify
from gpurig.model.findings import Finding, by_severity
from gpurig.model.machine import Machine
from gpurig.model.specifiers import split
from gpurig.model.verification import DeviceResult, Verification
from gpurig.verification import verdict
from gpurig.verification.child import run_payload

# Long enough for a driver to compile TensorFlow's PTX.
TIMEOUT = 900.0


def frameworks_in(environment: Environment) -> tuple[str, ...]:
    """Not one that is only there for another's sake, as TensorFlow 2.12 brings a JAX that cannot use the GPU."""
    record, found = environment.record(), [d for d in environment.distributions() if framework_of(d.name)]
    asked = {package.name for package in record.packages} if record else set()
    needed = {
        framework_of(name)
        for own in found
        for name, _, marker in map(split, own.requirements())
        if not marker and framework_of(name) != framework_of(own.name)
    }
    present = dict.fromkeys(framework_of(own.name) for own in found)
    return tuple(name for name in present if name and (name in asked or name not in needed))


def _compiled_modules(environment: Environment) -> list[str]:
    """The packages of the extensions that were built from source."""
    record, site = environment.record(), environment.site_packages
    built = [d for d in environment.distributions() if record and d.name in record.compiled]
    files = [path for d in built if not (framework_of(d.name) or parent_of(d.name)) for path in d.files()]
    return sorted({p.parent.name for p in files if p.name == "__init__.py" and p.parent.parent == site} - {"tests"})


def verify(environment: Environment, wanted: Verify, machine: Machine, timeout: float = TIMEOUT) -> Verification:
    on_gpu = wanted.device != "cpu" and not wanted.unverified
    installed = {found.name for found in environment.distributions()}
    results: list[DeviceResult] = []
    findings: list[Finding] = []
    for framework in wanted.frameworks:
        companions = [name for name in projects().framework[framework].companions if name in installed]
        # Some extensions load the GPU's driver on import.
        companions += _compiled_modules(environment) if framework == "torch" and not wanted.unverified else []
        own: list[DeviceResult] = []
        while True:
            run = run_payload(environment, f"verify_{framework}", [on_gpu, len(own), companions], timeout)
            tried = verdict.results(run, framework, on_gpu)
            own += tried
            findings += verdict.findings(run, framework, on_gpu, machine)
            count = max((event["of"] for event in run.events if event["event"] == "device"), default=0)
            if not tried or len(own) >= count:  # else one GPU took the process down, and others are left
                break
        results += own
        if on_gpu and 0 < len(own) < wanted.gpus:
            summary = f"{framework} sees {len(own)} of the {wanted.gpus} GPUs."
            findings.append(Finding("gpu-hidden", "warning", summary, fix="Check the *_VISIBLE_DEVICES variables."))
    if wanted.unverified:
        summary = f"The GPU is unverified, since {wanted.unverified}. Only the CPU was tried."
        findings.append(Finding("gpu-unverified", "warning", summary, fix="Run `gpurig verify` where the GPU is."))
    return Verification(findings=by_severity(findings), results=tuple(results))
