"""A plan's wheels as pins that pip and uv both accept."""

import json
import re
from pathlib import PurePosixPath

from gpurig.model.actions import InstallWheels
from gpurig.model.environment import Package
from gpurig.model.errors import InputError
from gpurig.model.plan import Plan
from gpurig.model.sources import Sources, redact
from gpurig.model.specifiers import split
from gpurig.model.versions import within

# Files from before these releases have no local part, on PyTorch's index too.
_UNLABELLED = {"torchaudio": "..0.9"}


def exact_pin(package: Package) -> str:
    """It admits the installed build, and no other variant whose version differs."""
    name = package.distribution or package.name
    if package.index == "pypi":
        return f"{name}==={package.version}"
    if package.index != "pytorch" or within(package.version, _UNLABELLED.get(name, "")):
        return f"{name}=={package.version}.*"  # conda-forge's and AMD's versions carry suffixes
    return f"{name}=={package.version}+{package.variant}"


def wheels_of(plan: Plan, form: str) -> InstallWheels:
    actions = [step.action for step in plan.steps if isinstance(step.action, InstallWheels)]
    if plan.route != "wheel" or plan.builds or not actions:
        raise InputError(
            f"This plan needs {'a compile' if plan.builds else 'conda packages'}, which {form} cannot express.",
            "Run `gpurig build`, and pass its wheels as --find-links." if plan.builds else "Use --export sh.",
        )
    return actions[-1]


def requirements(action: InstallWheels, plan: Plan) -> list[str]:
    """A vendor's pins name the variant, so that a dead index is an error and never PyPI's build instead."""
    labelled = {p.name: exact_pin(p) for p in plan.packages if p.index == "pytorch"}
    vendor = [
        labelled.get(split(pin)[0], pin) if re.fullmatch(r"[\w-]+==[\d.]+", pin) else pin
        for pin in action.vendor_builds
    ]
    return [*action.builds, *vendor, *action.further, *(name for name in action.optional if name != "pip")]


def index_lines(action: InstallWheels, sources: Sources) -> list[str]:
    lines = [f"--index-url {sources.mirrors['pypi']}"] if "pypi" in sources.mirrors else []
    if index := action.vendor_index:
        lines.append(f"--{'find-links' if index.flat else 'extra-index-url'} {sources.mirrored(index.url)}")

    lines += [f"--find-links {link if '://' in link else PurePosixPath(link).as_uri()}" for link in action.find_links]
    return list(map(redact, lines))


def remarks(plan: Plan) -> list[str]:
    """What the file cannot do itself, as comments."""
    lines = [f"Chosen by gpurig for Python {plan.python}."]
    lines += [f"Do first: {step.summary}." for step in plan.steps if step.root]
    lines += [
        f"Also needed: {step.summary}." for step in plan.steps if step.action and step.action.kind == "install_conda"
    ]
    lines += [f"Set {name}={value} wherever it runs." for name, value in plan.env.items()]
    return [comment(line) for line in lines]


def comment(text: str) -> str:
    return "# " + " ".join(redact(text).split()).rstrip("\\")


def as_requirements(plan: Plan, sources: Sources) -> str:
    action = wheels_of(plan, "a requirements file")
    lines = (
        *remarks(plan),
        *index_lines(action, sources),
        *requirements(action, plan),
        *plan.constraints,
        *_pinned_dependents(action, plan),
    )
    return "\n".join(lines) + "\n"


def _pinned_dependents(action: InstallWheels, plan: Plan) -> list[str]:
    named = {split(text)[0] for text in action.further}
    return [pin for pin in action.constraints if pin not in plan.constraints and split(pin)[0] in named]


def as_pyproject(plan: Plan, sources: Sources, name: str) -> str:
    action = wheels_of(plan, "pyproject.toml")
    wanted = requirements(action, plan)
    if unnamed := next((text for text in wanted if re.match(r"(-e )?[a-z+]+://", text)), None):
        raise InputError(f"pyproject.toml needs a name for {unnamed}.", "Write it as NAME @ URL.")
    lines = [
        *remarks(plan),
        "[project]",
        f"name = {_toml(name)}",
        'version = "0.1.0"',
        f'requires-python = "=={plan.python}.*"',
    ]
    lines += [_array("dependencies", wanted), "", "[tool.uv]"]
    lines += [_array("environments", [f"sys_platform == 'linux' and platform_machine == '{action.platform.arch}'"])]
    lines += [_array("constraint-dependencies", list(action.constraints))] if action.constraints else []
    lines += [_array("find-links", list(map(redact, action.find_links)))] if action.find_links else []
    if index := action.vendor_index:
        lines += ["", "[tool.uv.sources]"]
        lines += [
            f'{name} = {{ index = "gpu" }}' for name in dict.fromkeys(split(pin)[0] for pin in action.vendor_builds)
        ]
        lines += ["", "[[tool.uv.index]]", 'name = "gpu"', f"url = {_toml(redact(sources.mirrored(index.url)))}"]
        # A ROCm build pulls in packages that only its own index has, and sources reach direct dependencies alone.
        lines += ['format = "flat"'] * index.flat + ["explicit = true"] * (index.flat or plan.device != "rocm")
    if mirror := sources.mirrors.get("pypi"):
        lines += ["", "[[tool.uv.index]]", f"url = {_toml(redact(mirror))}", "default = true"]
    return "\n".join(lines) + "\n"


def _toml(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _array(key: str, values: list[str]) -> str:
    return f"{key} = [\n" + "".join(f"  {_toml(redact(value))},\n" for value in values) + "]"
