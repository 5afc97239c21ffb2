"""Compile a few lines with the build's own tools, so that a mismatch among them shows in seconds."""

from gpurig.building.cuda import nvcc_release
from gpurig.building.session import Session
from gpurig.model.findings import Finding
from gpurig.model.versions import number

_HOST = "#include <string>\nstd::string trial() { return std::to_string(1); }\n"
_KERNEL = "__global__ void trial(float* x) { *x = 1; }\n"


def try_tools(session: Session) -> None:
    build, folder = session.build, session.workspace.path / "trial"
    folder.mkdir(exist_ok=True)

    def attempt(name: str, text: str, *command: object) -> None:
        (folder / name).write_text(text, encoding="utf-8")
        argv = [*map(str, command), name, "-o", "trial.out"]
        session.workspace.run("Trying the compiler for", argv, folder, session.environment())

    attempt("trial.cpp", _HOST, session.tools.cxx, f"-march={build.march}", "-shared", "-fPIC")
    if session.tools.cuda:
        codes = [f"-gencode=arch=compute_{number(target)[0]},code={target}" for target in build.targets]
        attempt("trial.cu", _KERNEL, session.tools.cuda / "bin" / "nvcc", "-ccbin", session.tools.cxx, *codes, "-c")
    if session.rocm:
        option = "--amdgpu-target" if number(build.tools["rocm"]) < (5,) else "--offload-arch"
        targets = [f"{option}={target}" for target in build.targets]
        attempt("trial.hip", f"#include <hip/hip_runtime.h>\n{_KERNEL}", session.rocm / "bin" / "hipcc", *targets, "-c")


def note_substitutes(session: Session) -> None:
    wanted = session.build.tools.get("cuda")
    if session.tools.cuda and (found := nvcc_release(session.tools.cuda)) and found != wanted:
        session.used["cuda"] = found
        summary = f"conda-forge has no nvcc {wanted} for this build, so {found} compiles {session.build.title}."
        session.findings.append(Finding("toolkit-mismatch", "warning", summary))
