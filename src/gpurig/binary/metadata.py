"""What a package says about itself: in its dist-info, and in the files where frameworks leave their build settings."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace
from packaging.utils import canonicalize_name

from gpurig.core.needs import Needs
from gpurig.core.versions import number, short

_LONGEST_VALUE = 1000


class Package(Struct, frozen=True, kw_only=True):
    name: str = ""
    version: str = ""
    size: int | None = None  # of its file
    requires: tuple[str, ...] = ()
    requires_python: str | None = None
    extras: tuple[str, ...] | None = None  # None where its metadata was not read
    tags: tuple[str, ...] = ()  # as built, whatever the file is called now: "cp311-cp311-linux_x86_64"
    needs: Needs = Needs()
    kpacks: tuple[str, ...] = ()  # where GPU code that it does not bring is looked for
    evidence: dict[str, str] = {}  # a field of `needs`, and the file that decided it


def parse_metadata(metadata: str, wheel: str = "") -> Package:
    def values(text: str, key: str) -> tuple[str, ...]:
        headers = text.replace("\r\n", "\n").partition("\n\n")[0]
        return tuple(value.strip()[:_LONGEST_VALUE] for value in re.findall(rf"(?im)^{key}:(.*)$", headers))

    return Package(
        name=canonicalize_name("".join(values(metadata, "Name")[:1])),
        version="".join(values(metadata, "Version")[:1]),
        requires=values(metadata, "Requires-Dist"),
        requires_python="".join(values(metadata, "Requires-Python")[:1]) or None,
        extras=tuple(map(canonicalize_name, values(metadata, "Provides-Extra"))),
        tags=values(wheel, "Tag"),
    )


def find_pin(package: Package, name_pattern: str) -> str | None:
    """The version to which the package always pins a requirement; extras do not count."""
    pattern = re.compile(rf"(?:{name_pattern})\s*(?:\[[^]]*\])?\s*\(?\s*==\s*(\d+(?:\.\d+)*)")
    lines = [line.lower().replace("_", "-") for line in package.requires if not re.search(r"extra\s*==", line)]
    versions = {found[1] for line in lines if (found := pattern.match(line))}
    if len(versions) != 1:
        return None
    return versions.pop()


def python_span(tags: Iterable[str], libraries: Iterable[str]) -> str | None:
    """The Pythons that the native code loads in. Its own file names outweigh the tags."""
    tags, libraries = list(tags), list(libraries)
    suffixes = _find_pythons(r"\.(?:cpython-|cp)(3)(\d{1,2})[a-z]*(?:-[\w-]+)?\.(?:so|pyd)$", libraries)
    stable = _find_pythons(r"^cp(3)(\d{1,2})-abi3-", tags)
    if tags and all(tag.endswith("-any") for tag in tags):
        return None  # it runs without its extensions
    if stable and (not suffixes or any(name.endswith(".abi3.so") for name in libraries)):
        return f"{stable[0]}.."
    return " ".join(suffixes or _find_pythons(r"^cp\d+-cp(\d)(\d{1,2})", tags)) or None


def _find_pythons(pattern: str, texts: list[str]) -> list[str]:
    found = {(int(match[1]), int(match[2])) for text in texts if (match := re.search(pattern, text))}
    return [f"{major}.{minor}" for major, minor in sorted(found)]


def sort_targets(targets: Iterable[str]) -> tuple[str, ...]:
    """Without repeats, oldest first: "75" before "100", "gfx90a" before "gfx1030"."""

    def age(target: str) -> tuple[tuple[int, ...], str]:
        if processor := re.match(r"gfx(\d{1,2})([0-9a-f]{2})\b", target):
            return (int(processor[1]), int(processor[2], 16)), target
        return number(target[:20]), target

    return tuple(sorted(set(targets), key=age))


Texts = Mapping[str, str]  # the text of each declaration file that a package has, by its kind

# The libraries in which a framework's own kernels come soonest, and how many of their fat binaries speak for the rest.
KERNEL_LIBRARIES = {r"libtorch_(hip|cuda)\.so": 8, r"libtensorflow_framework\.so": 1}
# TensorFlow's operator libraries, which are small and have the same targets as the rest.
OPERATOR_LIBRARY = re.compile(r"_ops\.so$")

_SITE = r"(?:.*site-packages/)?"
_SITE_OR_DATA = r"(?:[^/]+\.data/(?:purelib|platlib)/|.*site-packages/)?"
_TENSORFLOW_HEADERS = _SITE_OR_DATA + r"(?:tensorflow(?:_core)?/include|external)/.*"


class _File(NamedTuple):
    folder: str  # a pattern
    name: str
    parse: Callable[[Texts], Needs] | None = None  # None: it only adds to another file
    marks_framework: bool = False


def declaration_kind(path: str) -> str | None:
    """Which declaration file this is, if any."""
    if not path.endswith(_NAMES) or len(path) > 400:
        return None
    folder, _, name = path.rpartition("/")
    for kind, file in _FILES.items():
        if name == file.name and re.fullmatch(file.folder, folder):
            return kind
    return None


def is_framework(texts: Texts) -> bool:
    return any(file.marks_framework for kind, file in _FILES.items() if kind in texts)


def parse_declarations(texts: Texts) -> Needs:
    """The needs that the package states itself. Empty where it states none."""
    texts = {kind: re.sub(r"\d{20,}|\r", "", text) for kind, text in texts.items()}  # no version is that long
    for kind, file in _FILES.items():
        if kind in texts and file.parse:
            return file.parse(texts)
    return Needs()


def parse_cpu_flags(texts: Texts) -> tuple[str, ...] | None:
    """Those that gpurig recorded when it compiled the wheel."""
    listed = _find(r'^  "cpu_flags": \[([^]]{0,1000})\]', texts.get("gpurig", ""))
    return None if listed is None else tuple(re.findall(r"\w+", listed))


def _parse_torch(texts: Texts) -> Needs:
    version_py = texts.get("torch", "")

    def setting(name: str) -> str | None:
        return _find(rf"""^{name}\b[^=\n]*=\s*['"](\d[\d.]*)""", version_py)

    if hip := setting("hip"):
        return Needs(device="rocm", rocm=short(setting("rocm") or hip))
    flags = _find(r'^#define NVCC_FLAGS_EXTRA "(.*)"', texts.get("torch-flags", "")) or ""
    code = " ".join(re.findall(r"code=(\[[^]]*\]|[^;\s]*)", flags))
    sm, ptx = _find_targets("sm", code), _find_targets("compute", code)
    if setting("cuda") or sm or ptx:
        return Needs(device="cuda", cuda=setting("cuda"), sm=sm, ptx=ptx)
    if setting("xpu"):
        return Needs(device="xpu")
    if re.search(r"(?m)^cuda\b[^=\n]*=\s*None", version_py):
        return Needs(device="cpu")
    return Needs()


def _parse_tensorflow(texts: Texts) -> Needs:
    build_info, rocm_config = texts["tensorflow"], texts.get("tensorflow-rocm", "")
    is_cuda_build = _find(r"is_cuda_build\W{1,5}(True|False)", build_info)
    is_rocm_build = _find(r"is_rocm_build\W{1,5}(True|False)", build_info)
    if is_rocm_build == "True":
        code = _find(r"^#define TF_ROCM_VERSION (\d{5,6})\b", rocm_config)
        return Needs(device="rocm", rocm=code and f"{int(code[:-4])}.{int(code[-4:-2])}")
    if is_cuda_build == "True":
        return _parse_tensorflow_cuda(build_info, texts.get("tensorflow-cuda", ""))
    # Before `is_rocm_build` existed, a ROCm build was one that is not for CUDA.
    if is_cuda_build == "False" and (is_rocm_build == "False" or not rocm_config):
        return Needs(device="cpu")
    return Needs()


def _parse_tensorflow_cuda(build_info: str, config: str) -> Needs:
    # On Windows the versions are spelt as in the DLLs' names: "64_112" is CUDA 11.2, and "64_8" is cuDNN 8.
    build_info = re.sub(r"(?<='cuda_version', ')64_(\d+)(\d)", r"\1.\2", build_info).replace("'64_", "'")
    config = re.sub(r'(?<=TF_CUDA_VERSION ")64_(\d+)(\d)', r"\1.\2", config).replace('"64_', '"')
    cuda = _find(r"""'cuda_version'\W{1,5}(\d[\d.]*)""", build_info) or _find(r'TF_CUDA_VERSION "(\d.*)"', config)
    cudnn = _find(r"cudnn_version\w*\W{1,5}(\d[\d.]*)", build_info) or _find(r'TF_CUDNN_VERSION "(\d.*)"', config)
    needs = Needs(device="cuda", cuda=cuda and short(cuda), cudnn=cudnn)
    if listed := _find(r"cuda_compute_capabilities\W{1,5}?\[([^]]+)\]", build_info):
        # "compute_80" asks for a cubin and for PTX.
        return replace(needs, sm=_find_targets("(?:sm|compute)", listed), ptx=_find_targets("compute", listed))
    listed = _find(r"^#define TF_CUDA(?:_COMPUTE)?_CAPABILITIES (.*)", config) or ""
    if sm := sort_targets(re.findall(r"\b\d{2,3}[af]?\b", listed.replace(".", ""))):
        return replace(needs, sm=sm, unseen=("ptx",))
    return needs


def _parse_xformers(texts: Texts) -> Needs:
    torch = _find(r'"torch":\s*"(\d[\d.]*\d)', texts["xformers"])
    code = _find(r'"cuda":\s*(\d{3,4})\b', texts["xformers"])
    return Needs(torch=torch, cuda=code and f"{int(code[:-2])}.{int(code[-2:])}")


def _find(pattern: str, text: str) -> str | None:
    if found := re.search(pattern, text, re.MULTILINE):
        return found[1]
    return None


def _find_targets(prefix: str, text: str) -> tuple[str, ...]:
    return sort_targets(re.findall(rf"{prefix}_(\d{{2,3}}[af]?)", text))


# By kind. Of the files that a package has, the first with a parser decides.
_FILES = {
    "torch": _File(_SITE + "torch", "version.py", _parse_torch, marks_framework=True),
    "torch-flags": _File(rf"(?:{_SITE}torch/)?include/ATen/cuda", "CUDAConfig.h", _parse_torch),
    "tensorflow": _File(
        _SITE_OR_DATA + "tensorflow(?:_core)?/python/platform", "build_info.py", _parse_tensorflow, marks_framework=True
    ),
    "tensorflow-cuda": _File(_TENSORFLOW_HEADERS + "/cuda", "cuda_config.h"),
    "tensorflow-rocm": _File(_TENSORFLOW_HEADERS + "/rocm", "rocm_config.h"),
    "xformers": _File(_SITE + "xformers", "cpp_lib.json", _parse_xformers),
    "gpurig": _File(r"[^/]+\.dist-info", "gpurig-build.json"),
}
_NAMES = tuple(file.name for file in _FILES.values())
