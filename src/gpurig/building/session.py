"""What a builder works with: the build, its folder, its tools, and the variables that its commands get."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from gpurig.building import cuda, rocm
from gpurig.building.resources import probe_build_host
from gpurig.building.toolchain import Command, Toolchain, Toolkit, ToolkitProvider, Words, link_toolchain, set_up_distcc
from gpurig.building.workspace import OUT_OF_MEMORY, Watch, Workspace
from gpurig.core.build import Build, Estimate, jobs_for
from gpurig.core.errors import StepError
from gpurig.core.findings import Finding
from gpurig.core.needs import device_of
from gpurig.core.sources import Sources
from gpurig.host.folders import build_folder

TOOLKITS: dict[str, ToolkitProvider] = {"cuda": cuda, "rocm": rocm}

# A compiler's heap grows to gigabytes. Huge pages and steps of 64 MB save about a tenth of its time.
_MALLOC_TUNABLES = "glibc.malloc.hugetlb=1:glibc.malloc.top_pad=67108864:glibc.malloc.mmap_threshold=33554432"
# No other variable is inherited: an active conda environment's CFLAGS or a stray CUDA_HOME would change the wheel.
_INHERITED = re.compile(
    r"HOME|USER|LOGNAME|LANG|LC_.*|TMPDIR|XDG_.*|SSH_AUTH_SOCK|(?i:.*_proxy)|SSL_CERT_.*|.*_CA_BUNDLE|GIT_.*|PIP_.*"
    r"|S?CCACHE_.*|DISTCC_.*|AWS_.*|GOOGLE_APPLICATION_CREDENTIALS"
)
_NOT_DISTRIBUTED = "Warning: failed to distribute"
_WORD = re.compile(r"\{(\w+)([;, ]?)\}")


def find_provider(build: Build) -> ToolkitProvider | None:
    """None for a build for the CPU."""
    return TOOLKITS.get(device_of(build.variant))


class Session:
    def __init__(self, build: Build, workspace: Workspace, tools: Toolchain, sources: Sources, jobs: int) -> None:
        self.build, self.workspace, self.tools, self.sources = build, workspace, tools, sources
        self.tree = workspace.source
        if build.source:
            self.tree /= build.source.subdirectory
        self.venv, self.home = workspace.path / "venv", workspace.path / "tools"
        self.python = self.venv / "bin" / "python"
        self.builder_variables = set_up_distcc(self.home)
        self.builder_path: list[Path] = []

        self.jobs, self._jobs_file = jobs, workspace.path / "jobs"
        if self._jobs_file.exists():
            self.jobs = min(jobs, int(self._jobs_file.read_text() or jobs))

        link_toolchain(tools, self.home)
        self.toolkit = Toolkit()
        if provider := find_provider(build):
            self.toolkit = provider.set_up(build, tools, self.home, sources, workspace.say)
        workspace.fixes = self.toolkit.fixes
        self.used = dict(self.toolkit.used)  # for the record: how a tool differs from the plan
        self.findings = list(self.toolkit.findings)

    def run(self, activity: str, command: Command, watch: Watch | None = None) -> None:
        self.workspace.run(activity, command, self.tree, self.environment(), watch)

    def compile(self, command: Callable[[], Command], watch: Watch | None = None) -> None:
        """Run the command, and when the memory runs out, again: with half the jobs, or as many as were seen to fit."""

        def read(line: str) -> None:
            if _NOT_DISTRIBUTED in line:
                self._warn_not_distributed()
            if watch:
                watch(line)

        while True:
            unit = "job" if self.jobs == 1 else "jobs"
            self.workspace.note(f"Compiling {self.build.title} with {self.jobs} {unit}")
            try:
                return self.run("Compiling", command(), read)
            except StepError as error:
                if error.cause != OUT_OF_MEMORY or self.jobs == 1:
                    raise
            measured = Estimate(job_bytes=self.workspace.usage.job_bytes)
            self.jobs = jobs_for(measured, self.jobs // 2, probe_build_host().memory_bytes)
            self._jobs_file.write_text(str(self.jobs))  # for a resumed build
            self.workspace.note("The memory ran out. Continuing with fewer jobs; what is compiled is kept.")

    def _warn_not_distributed(self) -> None:
        summary = f"A distcc worker failed, so some files of {self.build.title} are compiled on this machine."
        fix = f"Each worker has to run, with the same release of {self.tools.cxx.name} in its DISTCC_CMDLIST."
        finding = Finding("caveat", "warning", summary, fix=fix)
        if finding not in self.findings:
            self.findings.append(finding)
            self.workspace.say(f"{summary} {fix}")

    def environment(self) -> dict[str, str]:
        """The variables for the build's commands. The user's win over the recipe's, and those over the builder's."""
        prefix, toolkit = self.tools.prefix, self.toolkit
        folders = [*self.builder_path, self.venv / "bin", self.home / "bin"]
        folders += [*toolkit.path_first, prefix / "bin", *toolkit.path_last]
        variables = {
            "CCACHE_DIR": str(build_folder() / "ccache"),
            **{name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)},
            "PATH": os.pathsep.join((*map(str, folders), os.environ.get("PATH", os.defpath))),
            "CC": str(self.tools.cc),
            "CXX": str(self.tools.cxx),
            "MAX_JOBS": str(self.jobs),
            "CMAKE_BUILD_PARALLEL_LEVEL": str(self.jobs),
            "CMAKE_GENERATOR": "Ninja",
            "CMAKE_PREFIX_PATH": os.pathsep.join(map(str, (*toolkit.cmake_prefixes, prefix))),
            # With these, another build of the same source finds this one's objects.
            "CCACHE_BASEDIR": str(self.workspace.path),
            "CCACHE_NOHASHDIR": "1",
            "GLIBC_TUNABLES": _MALLOC_TUNABLES,
            "PYTHONUNBUFFERED": "1",
            "PYTHONNOUSERSITE": "1",
        }
        recipe = {name: self.fill(value) for name, value in self.build.recipe.variables.items()}
        return variables | toolkit.variables | self.builder_variables | recipe | self.build.variables

    def fill(self, text: str) -> str:
        """Fill in a recipe's words in braces. A list takes the separator that follows its name: {targets;}."""
        words = self._make_words()
        return _WORD.sub(lambda found: found[2].join(map(str, words[found[1]])), text)

    def _make_words(self) -> Words:
        build, tools = self.build, self.tools
        binutils = tools.cc.parent
        if build.glibc:
            binutils = self.home / "bin"
        words: Words = {
            "version": [build.version],
            "variant": [build.variant],
            "distribution": [build.name],
            "torch": [build.torch or ""],
            "targets": build.targets,
            "march": [build.march or ""],
            "jobs": [self.jobs],
            "python": [self.python],
            "python_version": [build.python],
            "tools": [tools.prefix],
            "cc": [tools.cc],
            "cxx": [tools.cxx],
            "binutils": [binutils],
            "clang": [(tools.prefix / "bin" / "clang").resolve()],
        }
        for provider in TOOLKITS.values():
            words |= dict.fromkeys(provider.word_names, ())
        return words | self.toolkit.words
