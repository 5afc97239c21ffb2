"""The builds that a choice needs, in order, each with its recipe, tools and targets."""

from collections.abc import Iterator

from msgspec.structs import replace

from gpurig.catalog.cpus import level_of, levels
from gpurig.catalog.recipes import Settings, Subject, settings
from gpurig.catalog.recipes_tools import cuda_packages, libstdcxx_of, tools
from gpurig.catalog.rocm import overrides
from gpurig.model.build import Build, Estimate, Recipe, Source
from gpurig.model.choice import Candidate, Choice
from gpurig.model.variants import toolkit_of
from gpurig.model.versions import number, short, within
from gpurig.resolve.question import Question
from gpurig.resolve.targets import arches, cuda_target, cudnn_for, gcc_span, neural_libraries, rebuilt_targets

_GB = 10**9
# The frameworks choose AVX-512 kernels at run time, and older compilers stumble over it as a baseline.
_HIGHEST_LEVEL = 3


def builds_of(question: Question, choice: Choice, candidate: Candidate) -> tuple[Build, ...]:
    return tuple(_Builds(question, choice, candidate))


def runs_as(choice: Choice, candidate: Candidate) -> str | None:
    """The target that the candidate's override makes the GPUs report."""
    rocm = toolkit_of(candidate.offer.package.variant)
    rows = (row for gpu in choice.gpus for row in overrides(gpu.arch or "", rocm))
    return next((row.arch for row in rows if row.value == candidate.override), None)


class _Builds:
    def __init__(self, question: Question, choice: Choice, candidate: Candidate) -> None:
        self.question, self.candidate, self.options = question, candidate, question.request.build
        self.package, self.python = candidate.offer.package, choice.python or ""
        self.needs = candidate.offer.needs[self.python]
        posing = runs_as(choice, candidate)
        self.base = Subject(
            name=self.package.name,
            version=self.package.version,
            device=choice.device,
            toolkit=short(self.needs.cuda or toolkit_of(self.package.variant) or "") if choice.gpus else "",
            targets=(posing,) if posing else arches(choice.gpus),
            parts=self.options.parts,
        )

    def __iter__(self) -> Iterator[Build]:
        after: tuple[str, ...] = ()
        if self.candidate.offer.route == "source" and not self.candidate.offer.in_place:
            if rebuilt_targets(self.needs):
                rocblas = self._build(replace(self.base, name="rocblas", version=self._rocm()))
                yield rocblas
                after = (rocblas.key,)
            # A framework only has to find rocBLAS at run time, so it is not compiled anew when that changes.
            framework = self._build(self.base)
            yield framework
            after += (framework.key,)
        for name, version in self.candidate.compiles.items():
            subject = replace(self.base, name=name, version=version, torch=self.package.version)
            yield replace(self._build(subject), after=after)

    def _rocm(self) -> str:
        """The release that is, or will be, on the system."""
        present = (each for each in self.question.machine.rocm_versions if within(each, self.base.toolkit))
        return short(f"{self.candidate.rocm or next(present, self.base.toolkit)}.0", 3)

    def _build(self, subject: Subject) -> Build:
        source = self._source(subject)
        subject = replace(subject, version=subject.version or (source.version if source else ""))
        recipe = settings(subject)
        if subject.device == "cuda":
            nearest = (cuda_target(arch, subject.toolkit, recipe.cubins) or arch for arch in subject.targets)
            subject = replace(subject, targets=tuple(dict.fromkeys(nearest)))
        # ROCm's own compiler and libraries are the system's, and need the system's C library.
        own_compiler = self.options.system_compiler or subject.device == "rocm"
        glibc = cuda_packages(subject.toolkit).glibc if subject.device == "cuda" else tools().glibc
        gcc = settings(self.base).gcc if subject.torch else recipe.gcc
        gcc = gcc if gcc == ".." else gcc_span(gcc, subject.toolkit if subject.device == "cuda" else None)
        flags, libstdcxx = self.question.machine.cpu.flags, libstdcxx_of(self.question.machine.os)
        return Build(
            name=subject.name,
            version=subject.version,
            variant="cpu" if subject.device == "cpu" else self.package.variant,
            python=self.python,
            targets=subject.targets,
            march=levels()[0 if flags is None else min(level_of(flags).level, _HIGHEST_LEVEL) - 1].march,
            libstdcxx=(libstdcxx.glibcxx, libstdcxx.cxxabi),
            glibc=None if own_compiler else glibc,
            tools=self._tools(subject, recipe, None if own_compiler else _gcc(gcc, libstdcxx.gcc)),
            source=source,
            recipe=self._recipe(subject, recipe, gcc),
            variables=self.options.variables,
            flags=self.options.bazel_flags if recipe.builder == "tensorflow" else (),
            torch=subject.torch or None,
            torch_origin=f"{self.package.variant} {self.package.index}" if subject.torch else "",
            proof=recipe.proof,
            estimate=_estimate(recipe, len(subject.targets)),
        )

    def _source(self, subject: Subject) -> Source | None:
        recipe = settings(subject)
        if given := self.options.sources.get(subject.name):
            return given
        if recipe.git:
            minor = number(subject.torch)[1] if subject.torch else ""
            ref = recipe.ref.format(version=subject.version, minor=short(subject.version), torch_minor=minor)
            return Source(kind="git", location=recipe.git, ref=ref)
        listed = self.question.extensions.get(subject.name)
        return listed.source if listed else None

    def _tools(self, subject: Subject, recipe: Settings, gcc: str | None) -> dict[str, str]:
        on_cuda = subject.device == "cuda"
        found = {
            "bazel": recipe.bazel,
            "gcc": gcc,
            "clang": recipe.clang if subject.device != "rocm" else "",
            "cuda": subject.toolkit if on_cuda and subject.toolkit not in recipe.hermetic else "",
            "hermetic-cuda": recipe.hermetic.get(subject.toolkit, " ").split(" ")[0] if on_cuda else "",
            "cudnn": cudnn_for(recipe, subject.toolkit, subject.targets) if on_cuda else "",
            "rocm": self._rocm() if subject.device == "rocm" else "",
        }
        return {name: version for name, version in found.items() if version}

    def _recipe(self, subject: Subject, recipe: Settings, gcc: str) -> Recipe:
        packages = [*tools().every_build, *recipe.packages]
        if subject.device == "cuda" and subject.toolkit not in recipe.hermetic:
            row = cuda_packages(subject.toolkit)
            packages += row.compiler
            if libraries := neural_libraries(recipe, subject.toolkit, subject.targets):
                packages += [*row.framework, *libraries]
        return Recipe(
            builder=recipe.builder,
            packages=tuple(packages),
            requirements=recipe.requirements,
            variables=recipe.variables,
            flags=recipe.flags,
            configs=recipe.configs,
            target=recipe.target,
            packager_flags=recipe.packager_flags,
            remove=recipe.remove,
            gcc=gcc,
        )


def _gcc(span: str, native: int) -> str:
    """The newest whose libstdc++ the target has, so that the wheel need not bring one; failing that, the newest."""
    low, high = map(int, span.split(".."))
    return str(min(high, native) if native >= low else high)


def _estimate(recipe: Settings, targets: int) -> Estimate:
    """The GPU code is about half of the work, and is compiled once for each target."""
    return Estimate(
        core_hours=recipe.core_hours * (1 + max(targets - 1, 0) / 2),
        disk_bytes=int(recipe.disk_gb * _GB),
        job_bytes=int(recipe.job_gb * _GB),
    )
