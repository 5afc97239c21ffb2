"""Turn an offer into a candidate: the Pythons, driver, override and system toolkit with which it fits, if any."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from gpurig.core.choice import Candidate, Driver, Offer
from gpurig.core.findings import VERDICT_ORDER, Finding, Fit, combine_findings, errors, unknown_build
from gpurig.core.machine import Gpu
from gpurig.core.needs import Needs, device_of, toolkit_of
from gpurig.core.request import RequestedFramework
from gpurig.core.versions import number, short, within
from gpurig.core.wording import listed
from gpurig.fit.rules import driver_faults, fit
from gpurig.offers.common import companions_for_targets, for_targets
from gpurig.resolve import members
from gpurig.resolve.add_ons import AddOns, add_members, find_add_ons
from gpurig.resolve.requirements import Inputs
from gpurig.vendors.registry import Vendor, vendor_named, vendor_of
from gpurig.vendors.rules import Override


class _Setup(Struct, frozen=True):
    """How one set of needs can be met."""

    fit: Fit
    override: Override | None = None
    driver: Driver | None = None
    replaces: tuple[Finding, ...] = ()  # why a driver that works today would have to go


class _Toolkit(Struct, frozen=True):
    """What a build needs of the system's toolkit."""

    install: str | None = None
    findings: tuple[Finding, ...] = ()
    replaces: tuple[Finding, ...] = ()  # why the one that is there does not do


class Judge:
    """Judges offers for one set of GPUs. Many builds have the same needs, so each set of needs is judged once."""

    def __init__(self, inputs: Inputs, gpus: tuple[Gpu, ...]) -> None:
        self.inputs, self.gpus, self.machine = inputs, gpus, inputs.machine
        self._may_change_driver = self.machine.owns_kernel and not inputs.request.no_system
        self._setups: dict[Needs, _Setup] = {}
        # A container's host has the driver: the plan says what the host needs, and does the rest.
        self._driver_faults: list[Finding] = []
        if self.machine.owns_kernel:
            self._driver_faults = driver_faults(self.machine, gpus)

    @cached_property
    def members(self) -> members.MemberJudge:
        return members.MemberJudge(self.inputs, self.gpus)

    def __call__(self, offer: Offer, requested: RequestedFramework) -> Candidate:
        add_ons = find_add_ons(offer, requested, self.inputs)
        if add_ons.compiles or self.inputs.stack.members:
            own = min(map(self._find_setup, offer.needs.values(), offer.needs), key=lambda each: _rank(each.fit))
            host = members.Host(offer, own.driver, own.override.arch if own.override else None)
            add_members(add_ons, host, self.members)
        pythons = [each for each in offer.needs if each in add_ons.pythons and self.inputs.python in (None, each)]
        setups = {python: self._find_setup(offer.needs[python], python) for python in pythons or offer.needs}
        setup = min(setups.values(), key=lambda each: _rank(each.fit), default=_Setup(combine_findings(())))
        toolkit = self._find_system_toolkit(offer, add_ons)

        findings = [*self._judge_availability(offer), *add_ons.findings]
        if not pythons:
            findings.append(self._explain_missing_python(offer))
        findings += setup.fit.findings
        if offer.doubt:
            findings.append(unknown_build(offer.doubt))
        findings += [Finding("caveat", "warning", caveat) for caveat in offer.caveats]
        result = combine_findings([*findings, *toolkit.findings])

        companions, override = add_ons.companions, None
        if pins := tuple(pin for companion in companions for pin in companion.constraints):
            offer = replace(offer, constraints=offer.constraints + pins)
        if setup.override:
            override = setup.override.value
            offer = for_targets(offer, (setup.override.arch,))
            companions = companions_for_targets(companions, (setup.override.arch,))
        return Candidate(
            offer=offer,
            verdict=result.verdict,
            findings=result.findings,
            pythons=tuple(python for python in pythons if setups[python].fit.verdict == setup.fit.verdict),
            companions=companions,
            members=add_ons.members,
            compiles=add_ons.compiles,
            on_cpu=add_ons.on_cpu,
            mixed=add_ons.mixed,
            driver=setup.driver,
            rocm=toolkit.install,
            replaces=setup.replaces + toolkit.replaces,
            override=override,
            jit=result.jit,
            vendor_supported=bool(self.gpus) and all(gpu.arch in offer.supported for gpu in self.gpus),
        )

    def _judge_availability(self, offer: Offer) -> Iterator[Finding]:
        for key in (offer.key, offer.package.index):
            if key in self.inputs.ruled_out:
                yield self.inputs.ruled_out[key]
        if offer.route == "conda" and self.inputs.target.kind == "venv":
            summary = f"The build needs a conda environment, and {self.inputs.target.path} is a venv."
            fix = "Name a new folder with --env, or compile with --route source."
            yield Finding("no-matching-wheel", "error", summary, fix=fix)
        target, arch = self.inputs.target, self.inputs.platform.arch
        if target.arch not in (None, arch):
            summary = f"The build is for {arch}, and the Python of {target.path} is for {target.arch}"
            if self.inputs.platform.os == "macos":
                summary += ", so it runs under Rosetta"
            fix = f"Name a new folder with --env, which gets a Python for {arch}."
            yield Finding("python-abi-mismatch", "error", f"{summary}.", fix=fix)

    def _explain_missing_python(self, offer: Offer) -> Finding:
        python = self.inputs.python
        if python is None:
            summary = "It has no Python version in common with the packages that go with it."
        elif python in offer.needs:
            summary = f"The packages that go with the build have no build for Python {python}."
        else:
            summary = f"There is no build for Python {python}, only for {listed(sorted(offer.needs, key=number))}."
        fix = "Leave out --python, and name a new folder with --env."
        return Finding("no-matching-wheel", "error", summary, fix=fix)

    def _find_system_toolkit(self, offer: Offer, add_ons: AddOns) -> _Toolkit:
        spans = (each.system_rocm for each in (offer, *add_ons.members))
        span, variant = next(filter(None, spans), None), offer.package.variant
        if not (span or add_ons.compiles) or not (vendor := vendor_of(device_of(variant))):
            return _Toolkit()
        if not span and vendor.rules.compiles_with_system_toolkit:
            span = short(toolkit_of(variant) or "")
        if not span:
            return _Toolkit()
        chosen = vendor.steps.choose_toolkit(self.machine, span)
        findings = []
        if chosen.problem:
            findings.append(chosen.problem)
        if chosen.install is None:
            return _Toolkit(findings=tuple(findings))
        need, replaces = f"The build needs {vendor.toolkit_title} {span} on the system", []
        if have := listed(vendor.rules.system_toolkits(self.machine)):
            lacking = Finding("toolkit-mismatch", "error", f"{need}; you have {have}.")
            replaces.append(lacking)
        else:
            lacking = Finding("toolkit-not-found", "error", f"{need}.")
        if self.inputs.request.no_system:
            findings.append(lacking)
        return _Toolkit(chosen.install, tuple(findings), tuple(replaces))

    def _find_setup(self, needs: Needs, python: str) -> _Setup:
        if needs.python and not within(python, needs.python):
            return _Setup(fit(needs, self.machine, python=python, gpus=()))
        if needs not in self._setups:
            if self.gpus and (vendor := vendor_named(self.gpus[0].vendor)):
                self._setups[needs] = self._add_driver(vendor, needs, self._find_override(vendor, needs))
            else:
                self._setups[needs] = _Setup(fit(needs, self.machine, gpus=()))
        return self._setups[needs]

    def _find_override(self, vendor: Vendor, needs: Needs) -> _Setup:
        """The build as it is, or under the override that fits better. One value has to suit all the GPUs."""
        setup = _Setup(fit(needs, self.machine, gpus=self.gpus))
        for override in vendor.rules.overrides(needs, self.gpus):
            result = fit(needs, self.machine, gpus=self.gpus, runs_as=override.arch)
            if _rank(result) < _rank(setup.fit):
                setup = _Setup(result, override)
        return setup

    def _add_driver(self, vendor: Vendor, needs: Needs, setup: _Setup) -> _Setup:
        """The setup with a new driver, where the present one is broken or too old and another would help."""
        as_is = replace(setup, fit=combine_findings([*self._driver_faults, *setup.fit.findings]))
        is_too_old = any(finding.cause == "driver-too-old" for finding in as_is.fit.findings)
        if not self._may_change_driver or not (self._driver_faults or is_too_old):
            return as_is
        chosen = vendor.steps.choose_driver(self.machine, self.gpus, needs)
        if chosen.obstacle:
            return replace(as_is, fit=combine_findings([*as_is.fit.findings, chosen.obstacle]))
        runs_as = setup.override.arch if setup.override else None
        result = fit(needs, chosen.machine, gpus=self.gpus, runs_as=runs_as)
        if self._driver_faults:
            return _Setup(result, setup.override, chosen.driver)
        if result.verdict == "fails":
            return as_is
        return _Setup(result, setup.override, chosen.driver, replaces=tuple(errors(as_is.fit.findings)))


def _rank(result: Fit) -> int:
    return VERDICT_ORDER.index(result.verdict)
