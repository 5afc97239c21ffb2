"""The system's CUDA and ROCm. Those inside Python environments are not the machine's."""

import re

from msgspec import UNSET, UnsetType

from gpurig.host.files import Files
from gpurig.model.machine import Cuda, Rocm
from gpurig.model.versions import number, short
from gpurig.probing.libraries import Libraries

_CUDA_VERSION_FILES = (
    ("version.json", r'"cuda"\s*:\s*\{[^}]*"version"\s*:\s*"(\d+\.\d+)'),
    ("version.txt", r"CUDA Version (\d+\.\d+)"),
)


def read_cuda(files: Files, libraries: Libraries) -> Cuda | UnsetType | None:
    chosen = [files.variable(name) for name in ("CUDA_HOME", "CUDA_PATH")]
    numbered = sorted(files.glob("/usr/local/cuda-[0-9]*"), key=number, reverse=True)
    prefixes = filter(None, (*chosen, "/usr/local/cuda", "/opt/cuda", *numbered))
    found = ((version, files.real(prefix)) for prefix in prefixes if (version := _cuda_at(files, libraries, prefix)))
    version, path = next(found, (None, None))
    if not version and (runtime := libraries.version("libcudart")):
        version, path = short(runtime), "/usr" if files.exists("/usr/bin/nvcc") else None
    folders = [*libraries.folders, *([f"{path}/lib64"] if path else [])]
    cuda = Cuda(
        version=version,
        path=path,
        cudnn=libraries.version("libcudnn", folders),
        nccl=libraries.version("libnccl", folders),
    )
    return cuda if cuda != Cuda() else _absent(files)


def _cuda_at(files: Files, libraries: Libraries, prefix: str) -> str | None:
    for name, pattern in _CUDA_VERSION_FILES:
        if found := re.search(pattern, files.text(f"{prefix}/{name}") or ""):
            return found[1]
    # Container images leave those files out.
    if found := re.search(r"#define CUDA_VERSION (\d+)", files.text(f"{prefix}/include/cuda.h", 32_768) or ""):
        return f"{int(found[1]) // 1000}.{int(found[1]) % 1000 // 10}"
    runtime = libraries.version("libcudart", [f"{prefix}/lib64", f"{prefix}/lib"])
    return short(runtime) if runtime else None


def read_rocm(files: Files, libraries: Libraries) -> Rocm | UnsetType | None:
    """The legacy line lives in /opt/rocm-X.Y.Z and the Core SDK in /opt/rocm/core-X.Y; links name the default."""
    numbered = files.glob("/opt/rocm/core-[0-9]*") + files.glob("/opt/rocm-[0-9]*")
    numbered.sort(key=lambda prefix: number(prefix.rpartition("/")[2]), reverse=True)
    linked = files.real("/opt/rocm/lib").removesuffix("/lib")
    prefixes = map(files.real, filter(None, (files.variable("ROCM_PATH"), "/opt/rocm", linked, *numbered)))
    installs = {
        prefix: version for prefix in dict.fromkeys(prefixes) if (version := _rocm_at(files, libraries, prefix))
    }
    own_folders = [folder for folder in libraries.folders if folder.startswith(("/usr/lib", "/lib"))]
    if packaged := libraries.version("libamdhip64", own_folders):  # a distribution's own, named after its release
        installs["/usr"] = short(packaged)
    if not installs:
        return _absent(files)
    path, version = next(iter(installs.items()))
    return Rocm(
        version=version, path=path, others=tuple(dict.fromkeys(each for each in installs.values() if each != version))
    )


def _rocm_at(files: Files, libraries: Libraries, prefix: str) -> str | None:
    for name in ("version", "version-dev", "version-libs"):
        if found := re.match(r"\d+\.\d+(?:\.\d+)?", files.text(f"{prefix}/.info/{name}") or ""):
            return found[0]
    # Removing ROCm leaves its folder behind, so the name counts only while the runtime is in it.
    named = re.search(r"-(\d+\.\d+(?:\.\d+)?)$", prefix)
    return named[1] if named and libraries.version("libhsa-runtime64", [f"{prefix}/lib"]) else None


def _absent(files: Files) -> UnsetType | None:
    return None if files.names("/usr") else UNSET
