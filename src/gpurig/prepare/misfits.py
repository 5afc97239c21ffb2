"""Judge the wheels that go with a framework as `check` does, and step back to a release that runs."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from gpurig.binary.metadata import Package
from gpurig.binary.summary import DEVICE_MARKS
from gpurig.catalog.packages import framework_of, is_gpu_library, is_member, package_info, parent_of
from gpurig.check.judge import Checked, Setting, judge, without_gpu_code
from gpurig.check.read import read_link
from gpurig.core.actions import Locked
from gpurig.core.choice import Choice, Offer
from gpurig.core.errors import GpurigError, NothingFitsError
from gpurig.core.findings import UNKNOWN_BUILD, Finding, errors
from gpurig.core.machine import Machine
from gpurig.core.needs import Needs, device_of
from gpurig.core.sources import Sources
from gpurig.core.versions import short, split
from gpurig.environments.downloads import find_in_local_index, find_on_disk
from gpurig.environments.uv import ConflictError
from gpurig.fit.rules import with_driver
from gpurig.net.credentials import restore
from gpurig.net.simple import Link
from gpurig.prepare import listings
from gpurig.resolve.requirements import Inputs, with_pulled_in
from gpurig.vendors.registry import vendor_of

# Resolves the packages again under more constraints.
Resolve = Callable[[Sequence[str]], Sequence[Locked]]

_MOST_STEPS_BACK = 12
_NO_KERNELS = "gpu-arch-not-in-build"
# The warnings that say that a package will leave the GPU idle.
_FALLBACK_CAUSES = (_NO_KERNELS, "wrong-vendor-build", "driver-too-old")


class Fitted(NamedTuple):
    files: Sequence[Locked]
    constraints: tuple[str, ...] = ()  # those that keep out the releases which do not run
    notes: tuple[Finding, ...] = ()
    misfit: Finding | None = None  # a package of which no allowed release runs
    needs: Mapping[str, Needs] = {}  # by name, of the wheels that were read; with a misfit, of those that failed


class _Failure(NamedTuple):
    file: Locked
    checked: Checked


def fit_wheels(
    files: Sequence[Locked],
    resolve: Resolve,
    inputs: Inputs,
    choice: Choice,
    sources: Sources,
    *,
    trusts_catalog: bool = False,
) -> Fitted:
    """Replace each wheel that fails by the newest older one that fits and is built for the same kind of device.

    With `trusts_catalog`, a member whose GPUs the catalog lists is not read.
    """
    setting, installed = _make_setting(inputs.machine, choice), inputs.target.installed
    named = {split(text)[0] for text in inputs.requirements.other_requirements}
    members = _list_members(inputs, choice)
    trusted = {name for name, offer in members.items() if trusts_catalog and offer.terms.is_judged}
    recorded = {member.name for member in inputs.target.record.stack} if inputs.target.record else set()
    constraints: list[str] = []
    failed: dict[str, _Failure] = {}  # the newest release of each package that had to go
    for_other_gpus: set[str] = set()
    for _ in range(_MOST_STEPS_BACK):
        new = [file for file in files if installed.get(file.name) != file.version]
        # An installed wheel with GPU code is read too: the rest of the stack has to agree with it.
        read = [file for file in files if file in new or file.name in recorded - members.keys()]
        read = [file for file in read if _has_unjudged_code(file, named) and file.name not in trusted]
        checked = _check_wheels(read, members, setting, sources)
        checked |= {file.name: _excuse(file, checked[file.name], inputs, sources) for file in read}
        checked |= {name: _as_optional(checked[name]) for name in for_other_gpus & checked.keys()}
        bad = [file for file in new if not _is_acceptable(checked.get(file.name), failed.get(file.name))]
        if not bad:
            needs = {name: result.needs for name, result in checked.items()}
            return Fitted(files, tuple(constraints), tuple(_gather_notes(files, checked, failed)), needs=needs)
        for file in bad:
            if file.name not in failed:
                failed[file.name] = _Failure(file, checked[file.name])
            constraints.append(f"{file.name}!={short(file.version)}.*")
        misfit = _explain_failure(failed[bad[0].name])
        if bad[0].direct or misfit.cause == "wrong-vendor-build":
            break
        try:
            files = resolve(constraints)
        except NothingFitsError as error:
            # A member that supports this GPU may pin kernels that it uses only on others.
            holders = {name for name, offer in members.items() if offer.terms.is_judged}
            parts = {file.name for file in bad if file.name not in named and _lacks_only_kernels(failed[file.name])}
            if not (parts and isinstance(error, ConflictError) and holders & error.mentioned):
                break
            for_other_gpus |= parts
            failed = {name: failure for name, failure in failed.items() if name not in parts}
            constraints = [line for line in constraints if split(line)[0] not in parts]
    return Fitted(files, misfit=misfit, needs={name: each.checked.needs for name, each in failed.items()})


def suit_named_wheel(fitted: Fitted, inputs: Inputs, choice: Choice) -> Inputs:
    """Where a wheel that the user named was built for another build of its framework, let the framework move.

    For any other misfit, the inputs stay as they are.
    """
    misfit = fitted.misfit
    file = next((each for each in fitted.files if misfit and each.name == misfit.package and each.direct), None)
    host = next((each.offer for each in choice.chosen if package_info(each.offer.package.name).hosts_extensions), None)
    if not (misfit and file and host and misfit.cause == "companion-mismatch"):
        return inputs
    name, needs = host.package.name, fitted.needs[file.name]
    if needs.device not in (None, "cpu", choice.device):
        return inputs
    if needs.torch and short(needs.torch) != short(host.package.version):
        held = with_pulled_in(inputs.requirements, {name: short(needs.torch)}, file.filename)
        return replace(inputs, requirements=held)
    summary = f"{file.filename} was built for another C++ ABI or device than {host.title}, so that build is not used."
    why = Finding(misfit.cause, "error", summary, package=name)
    return replace(inputs, ruled_out=inputs.ruled_out | {host.key: why})


def _list_members(inputs: Inputs, choice: Choice) -> dict[str, Offer]:
    """By distribution, the builds that were chosen from the catalog."""
    wanted = {name for name, member in inputs.stack.members.items() if not member.is_measured}
    return {
        each.package.distribution or each.package.name: each for each in choice.offers if each.package.name in wanted
    }


def _make_setting(machine: Machine, choice: Choice) -> Setting:
    """The machine as the environment will see it: the chosen GPUs alone, under the planned driver and override."""
    setting = Setting(with_driver(replace(machine, gpus=choice.gpus), choice.driver), choice.python)
    vendor = vendor_of(choice.device)
    for candidate in choice.chosen:
        package = candidate.offer.package
        if vendor and candidate.override:
            setting = setting._replace(runs_as=vendor.rules.override_arch(candidate.override))
        if package_info(package.name).hosts_extensions and choice.python in candidate.offer.needs:
            needs = replace(candidate.offer.needs[choice.python], device=device_of(package.variant))
            setting = setting._replace(torch=Package(name=package.name, version=package.version, needs=needs))
    return setting


def _excuse(file: Locked, checked: Checked, inputs: Inputs, sources: Sources) -> Checked:
    """Let a package that the catalog does not know stay, with warnings, where its GPU code seems to be optional.

    That is so if the release also has a wheel of pure Python. It may be so if the wheel loads no GPU library, and
    then only one that the user asked for by name is refused.
    """
    problems = errors(checked.findings)
    if not problems or is_member(file.name) or any(each.cause not in _FALLBACK_CAUSES for each in problems):
        return checked
    typed = {split(text)[0] for text in inputs.request.specs if text not in inputs.request.inherited}
    is_linked = any(re.match(marks.linked, name) for marks in DEVICE_MARKS.values() for name in checked.needs.libraries)
    is_optional = problems[0].cause == "wrong-vendor-build" and not is_linked and file.name not in typed
    with suppress(GpurigError):
        rows = [] if is_optional or file.direct else listings.list_rows(file.name, sources)
        is_optional |= any(row.version == file.version and row.filename.endswith("-any.whl") for row in rows)
    if not is_optional:
        return checked
    return _as_optional(checked)


def _lacks_only_kernels(failure: _Failure) -> bool:
    causes = {finding.cause for finding in errors(failure.checked.findings)}
    return causes == {_NO_KERNELS} and not is_member(failure.file.name)


def _as_optional(checked: Checked) -> Checked:
    problems = errors(checked.findings)
    findings = [Finding(each.cause, "warning", f"{each.summary} Its GPU code will not run.") for each in problems]
    return replace(checked, verdict="unknown", findings=tuple(findings), needs=without_gpu_code(checked.needs))


def _is_acceptable(checked: Checked | None, replaced: _Failure | None) -> bool:
    if replaced is None:
        return checked is None or checked.verdict != "fails"
    return checked is not None and checked.verdict != "fails" and checked.needs.device == replaced.checked.needs.device


def _explain_failure(failure: _Failure) -> Finding:
    name, version = failure.file.name, failure.file.version
    first, *others = errors(failure.checked.findings)
    return Finding(
        first.cause,
        "error",
        f"{name} {version} cannot run on this machine. {first.summary}",
        (*first.evidence, *(finding.summary for finding in others)),
        f"Leave out {name}, or name a release or a wheel of it that `gpurig check` accepts.",
        package=name,
    )


def _gather_notes(
    files: Sequence[Locked], checked: dict[str, Checked], failed: dict[str, _Failure]
) -> Iterator[Finding]:
    for file in files:
        title = f"{file.name} {file.version}"
        if failure := failed.get(file.name):
            reason = errors(failure.checked.findings)[0]
            summary = f"{title} is taken instead of {failure.file.version}. {reason.summary}"
            yield Finding(reason.cause, "note", summary, package=file.name)
        if result := checked.get(file.name):
            for finding in result.findings:
                if finding.cause in (UNKNOWN_BUILD, *_FALLBACK_CAUSES):
                    yield replace(finding, summary=f"{title}: {finding.summary}", package=file.name)


def _check_wheels(
    files: Sequence[Locked], members: Mapping[str, Offer], setting: Setting, sources: Sources
) -> dict[str, Checked]:
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda file: _check_wheel(file, members.get(file.name), setting, sources), files)
        return {file.name: result for file, result in zip(files, results, strict=True)}


def _has_unjudged_code(file: Locked, named: set[str]) -> bool:
    if framework_of(file.name) or parent_of(file.name):
        return False
    if is_gpu_library(file.name) and file.name not in named:
        return False  # it comes with the framework, and was judged with it
    return file.filename.endswith(".whl") and not file.filename.endswith("-any.whl")


def _check_wheel(file: Locked, member: Offer | None, setting: Setting, sources: Sources) -> Checked:
    copy = find_on_disk(file, sources) or find_in_local_index(file)
    try:
        url = copy.as_uri() if copy else restore(file.url, sources)
        package = read_link(Link(filename=file.filename, url=url, sha256=file.sha256), sources, hashed=bool(copy))
    except GpurigError as error:
        unread = Finding(UNKNOWN_BUILD, "note", f"It could not be checked. {error}")
        return Checked(target=file.filename, verdict="unknown", findings=(unread,))
    if member is None:
        return judge(file.filename, package, setting, official=not file.direct)
    return _check_member(file, package, member, setting)


def _check_member(file: Locked, package: Package, offer: Offer, setting: Setting) -> Checked:
    """A wheel may hold code for several toolkits. The catalog tells which of them this stack will use."""
    chosen, needs = next(iter(offer.needs.values())), package.needs
    if chosen.device != needs.device or offer.terms.gpus:
        needs = without_gpu_code(needs)
    elif (needs.cuda or "").partition(".")[0] != (chosen.cuda or "").partition(".")[0]:
        needs = replace(needs, cuda=chosen.cuda)
    if offer.terms.framework:
        setting = setting._replace(torch=setting.torch if needs.torch else None)
    checked = judge(file.filename, replace(package, needs=needs), setting, official=not file.direct)

    # It was chosen for the GPU, so that it could also run on the CPU is no excuse.
    lacking = [replace(finding, severity="error") for finding in checked.findings if finding.cause == _NO_KERNELS]
    if lacking and not offer.terms.is_judged:
        return replace(checked, verdict="fails", findings=(*lacking, *checked.findings))
    return checked
