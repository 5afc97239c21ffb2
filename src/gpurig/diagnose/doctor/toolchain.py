"""The toolkit and compiler that an extension would be built with. Running a framework needs neither, hence notes."""

import re
import shutil
from collections.abc import Iterator

from gpurig.catalog import cuda
from gpurig.diagnose.doctor.origins import set_in
from gpurig.diagnose.doctor.patient import Patient
from gpurig.diagnose.doctor.problem import Problem
from gpurig.host.process import run
from gpurig.model.machine import Cuda
from gpurig.model.versions import number, short

_HOMES = {"nvidia": ("CUDA_HOME", "CUDA_PATH"), "amd": ("ROCM_PATH", "ROCM_HOME")}


def check(patient: Patient) -> Iterator[Problem]:
    for name in _HOMES[patient.vendor or ""] if patient.files and patient.live else ():
        if patient.files and (folder := patient.variables.get(name)) and patient.files.exists(folder) is False:
            summary = f"{name} is {folder}, which does not exist."
            yield Problem("toolkit-not-found", "warning", summary, set_in(patient, name), "Correct it, or unset it.")
    system, torch = patient.machine.cuda, patient.builds.get("torch")
    if patient.vendor != "nvidia" or not (isinstance(system, Cuda) and system.version and system.path):
        return
    if torch and torch.cuda and short(torch.cuda, 1) != short(system.version, 1):
        summary = f"torch has CUDA {torch.cuda} and the toolkit is {system.version}: extensions will not compile."
        fix = f"torch itself is unaffected. To build one, point CUDA_HOME at a toolkit {short(torch.cuda, 1)}.x."
        yield Problem("toolkit-mismatch", "note", summary, (system.path,), fix)
    toolkit = cuda.toolkit(system.version)
    if toolkit and toolkit.version == short(system.version) and (gcc := _gcc(patient)) and gcc > toolkit.gcc:
        summary = f"The nvcc of CUDA {system.version} takes gcc up to {toolkit.gcc}; this machine's is {gcc}."
        fix = f"Only compiling is affected. For that, install gcc {toolkit.gcc} and set CC and CXX."
        yield Problem("compiler-unsupported", "note", summary, fix=fix)


def _gcc(patient: Patient) -> int | None:
    """For an environment that may compile; a bare machine is spared the child."""
    compiler = patient.variables.get("CC", "gcc")
    if not (patient.live and patient.builds and re.search(r"gcc(-\d+)?$", compiler) and shutil.which(compiler)):
        return None
    return next(iter(number(run([compiler, "-dumpversion"], timeout=10).stdout)), None)
