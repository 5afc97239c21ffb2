"""Put one package that was read before `fit`, and add what only a real file can show."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from gpurig.binary.metadata import Package
from gpurig.catalog.gpus import strength
from gpurig.catalog.known import with_known_needs
from gpurig.catalog.projects import framework_of, parent_of
from gpurig.fit import fit
from gpurig.fit.driver import driver_findings
from gpurig.fit.verdict import add_up, doubt
from gpurig.jobs.check.tags import name_findings
from gpurig.model.findings import Finding, Verdict, errors
from gpurig.model.machine import Gpu, Machine
from gpurig.model.needs import VENDOR_OF, Needs
from gpurig.model.versions import number, short
from gpurig.model.wording import listed

_NO_KERNELS = "gpu-arch-not-in-build"
_READ_MORE = "For a remote wheel, --thorough reads as far as it takes."
_EVIDENCE_FOR = {
    "glibc-too-old": ("glibc",),
    "libstdcxx-too-old": ("glibcxx", "cxxabi"),
    "executable-stack": ("executable_stack",),
    _NO_KERNELS: ("targets",),
}


class Setting(NamedTuple):
    """What a package is to run on."""

    machine: Machine
    python: str | None = None
    torch: Package | None = None  # the one that the environment holds
    thorough: bool = False


class Checked(Struct, frozen=True, kw_only=True):
    target: str
    verdict: Verdict
    needs: Needs = Needs()
    findings: tuple[Finding, ...] = ()


def judge(target: str, package: Package, setting: Setting, *, official: bool) -> Checked:
    """`target` is the file's name, if it has one. Only an `official` build gets the catalog's facts."""
    needs = package.needs
    if needs.gfx and setting.machine.compute_gpus("amd") and not setting.machine.compute_gpus("nvidia"):
        needs = replace(needs, device="rocm")  # it may bring code for both vendors
    if official:
        needs = with_known_needs(package.name, package.version, needs)
    findings = [_with_evidence(finding, package) for finding in _for_each_gpu(needs, setting)]
    said = {finding.cause for finding in errors(findings)}
    by_name = name_findings(target, needs, package.requires_python, setting.machine, setting.python)
    findings += [finding for finding in by_name if finding.cause not in said or "renamed" in finding.summary]
    findings += _torch_findings(needs, setting.torch) if setting.torch and package.name != "torch" else ()
    findings += _limits(package.name, needs, setting.machine, official)
    result = add_up(findings)
    return Checked(target=target, verdict=result.verdict, needs=needs, findings=result.findings)


def _for_each_gpu(needs: Needs, setting: Setting) -> Iterator[Finding]:
    """The strongest GPU decides. A weaker card that goes unserved, or a driver still to install, is a warning."""
    gpus = sorted(setting.machine.compute_gpus(VENDOR_OF.get(needs.device or "", "none")), key=strength, reverse=True)
    decisive = list(_fit_findings(needs, setting, gpus[:1] or None))
    yield from decisive
    lesser = [finding for gpu in gpus[1:] for finding in _fit_findings(needs, setting, [gpu])]
    yield from (replace(finding, severity="warning") for finding in errors(lesser) if finding not in decisive)
    for finding in errors(driver_findings(setting.machine, gpus[0]) if gpus else ()):
        yield replace(finding, severity="warning", fix="`gpurig plan` shows the steps that set up the driver.")


def _fit_findings(needs: Needs, setting: Setting, gpus: list[Gpu] | None) -> Iterator[Finding]:
    """A lack of kernels is certain only if neither partial targets nor unread PTX could serve the GPU."""

    def partial(prefix: str) -> tuple[str, ...]:
        return tuple(target.removeprefix(prefix) for target in needs.partial if target.startswith(prefix))

    at_best = replace(
        needs,
        sm=needs.sm + partial("sm_"),
        ptx=needs.ptx + partial("compute_") + (needs.sm if "ptx" in needs.unseen else ()),
        gfx=needs.gfx + tuple(target for target in needs.partial if not target.startswith(("sm_", "compute_"))),
    )
    hopeless = [
        finding for finding in fit(at_best, setting.machine, gpus=gpus).findings if finding.cause == _NO_KERNELS
    ]
    for finding in fit(needs, setting.machine, python=setting.python, gpus=gpus).findings:
        if finding.cause != _NO_KERNELS or (hopeless and "ptx" not in needs.unseen):
            yield finding
        elif hopeless:
            yield from (replace(each, evidence=(f"cubins: {' '.join(needs.sm)}",)) for each in hopeless)
        elif "ptx" in needs.unseen:
            yield replace(doubt(f"{finding.summary} Whether it has PTX was not seen."), fix=_READ_MORE)
        else:
            yield doubt(f"Only some of its kernels serve this GPU: those for {listed(needs.partial)}.")


def _with_evidence(finding: Finding, package: Package) -> Finding:
    files = dict.fromkeys(package.evidence.get(field) for field in _EVIDENCE_FOR.get(finding.cause, ()))
    return replace(finding, evidence=(*finding.evidence, *(f"read from {file}" for file in files if file)))


def _torch_findings(needs: Needs, torch: Package) -> Iterator[Finding]:
    def mismatch(summary: str) -> Finding:
        return Finding("companion-mismatch", "error", summary, fix=f"Get the build for torch {torch.version}.")

    if needs.torch and short(needs.torch) != short(torch.version):
        yield mismatch(f"It was built for torch {needs.torch}; the environment has {torch.version}.")
    elif not needs.torch and needs.cxx11_abi is not None:
        yield doubt(f"It calls into torch but does not say which release; the environment has {torch.version}.")
    if None not in (needs.cxx11_abi, torch.needs.cxx11_abi) and needs.cxx11_abi != torch.needs.cxx11_abi:
        abi = "the C++11 ABI" if needs.cxx11_abi else "the ABI before C++11"
        yield mismatch(f"It was built with {abi}, and the environment's torch was not.")
    theirs = torch.needs
    for device, prefixes in (("cuda", ("libtorch_cuda", "libc10_cuda")), ("rocm", ("libtorch_hip", "libc10_hip"))):
        if theirs.device not in (None, device) and any(name.startswith(prefixes) for name in needs.libraries):
            yield mismatch(f"It loads torch's {device} libraries; the environment's torch is a {theirs.device} build.")
    if needs.torch and needs.cuda and theirs.cuda and number(needs.cuda)[:1] != number(theirs.cuda)[:1]:
        yield doubt(f"It was built with CUDA {needs.cuda}, and the environment's torch with {theirs.cuda}.")


def _limits(name: str, needs: Needs, machine: Machine, official: bool) -> Iterator[Finding]:
    """What the reader could not see, where it matters to this machine."""
    gpus = [gpu.label for vendor in ("nvidia", "amd") for gpu in machine.compute_gpus(vendor)]
    framework = framework_of(name)
    if gpus and needs.device == "cpu" and (framework in ("torch", "tensorflow") or parent_of(name)):
        summary = f"It has no GPU code, so it will not use {listed(dict.fromkeys(gpus))}."
        yield Finding("cpu-only-build", "warning", summary, fix="`gpurig install` chooses a build for the GPU.")
    if gpus and needs.device == "cpu" and framework == "jax":
        yield Finding("cpu-only-build", "note", "JAX's GPU code is in its plugin: check jax-cuda12-plugin or its kin.")
    if gpus and needs.device != "cpu" and "targets" in needs.unseen and not (needs.sm or needs.ptx or needs.gfx):
        yield replace(doubt("No GPU code was found in the part that was read; the rest may hold some."), fix=_READ_MORE)
    if "glibc" in needs.unseen:
        yield doubt("The glibc floor of one of its libraries could not be found, so it may need a newer one.")
    if needs.cpu_arch == "x86_64" and needs.cpu_flags is None and "avx" not in (machine.cpu.flags or ("avx",)):
        summary = "This CPU lacks AVX, and nothing in a binary says whether it needs that."
        yield doubt(summary) if framework and not official else Finding("cpu-needs-unknown", "note", summary)
