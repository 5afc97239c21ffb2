"""The build settings that torch, TensorFlow and xformers leave in small text files."""

import re
from collections.abc import Mapping

from msgspec.structs import replace

from gpurig.model.needs import Needs
from gpurig.model.versions import number, short

_TENSORFLOW = r"(?:[^/]+\.data/(?:purelib|platlib)/|.*site-packages/)?"
_FILES = {
    "torch": r"(?:.*site-packages/)?torch/version\.py",
    "torch-flags": r"(?:(?:.*site-packages/)?torch/)?include/ATen/cuda/CUDAConfig\.h",
    "tensorflow": _TENSORFLOW + r"tensorflow(?:_core)?/python/platform/build_info\.py",
    "tensorflow-cuda": _TENSORFLOW + r"(?:tensorflow(?:_core)?/include|external)/.*/cuda/cuda_config\.h",
    "tensorflow-rocm": _TENSORFLOW + r"(?:tensorflow(?:_core)?/include|external)/.*/rocm/rocm_config\.h",
    "xformers": r"(?:.*site-packages/)?xformers/cpp_lib\.json",
}
_ENDINGS = ("version.py", "Config.h", "build_info.py", "_config.h", "cpp_lib.json")


def declaration_kind(path: str) -> str | None:
    if not path.endswith(_ENDINGS) or len(path) > 400:
        return None
    return next((kind for kind, pattern in _FILES.items() if re.fullmatch(pattern, path)), None)


def is_framework(texts: Mapping[str, str]) -> bool:
    return "torch" in texts or "tensorflow" in texts


def declared_needs(texts: Mapping[str, str]) -> Needs:
    """`texts` maps each kind of declaration to its file's text."""
    texts = {kind: re.sub(r"\d{20,}", "", text) for kind, text in texts.items()}  # no version is that long
    if "torch" in texts or "torch-flags" in texts:
        return _torch(texts.get("torch", ""), texts.get("torch-flags", ""))
    if "tensorflow" in texts:
        return _tensorflow(texts["tensorflow"], texts.get("tensorflow-cuda", ""), texts.get("tensorflow-rocm", ""))
    built = texts.get("xformers", "")
    cuda = _find(r'"cuda":\s*(\d{3,4})\b', built)
    return Needs(torch=_find(r'"torch":\s*"(\d[\d.]*\d)', built), cuda=cuda and f"{int(cuda[:-2])}.{int(cuda[-2:])}")


def _find(pattern: str, text: str) -> str | None:
    found = re.search(pattern, text, re.MULTILINE)
    return found[1] if found else None


def _torch(version_py: str, config: str) -> Needs:
    def setting(name: str) -> str | None:
        return _find(rf"""^{name}\b[^=\n]*=\s*['"](\d[\d.]*)""", version_py)

    if hip := setting("hip"):
        return Needs(device="rocm", rocm=short(setting("rocm") or hip))
    flags = _find(r'^#define NVCC_FLAGS_EXTRA "(.*)"', config) or ""
    code = " ".join(re.findall(r"code=(\[[^]]*\]|[^;\s]*)", flags))
    sm, ptx = (in_order(re.findall(rf"{kind}_(\d{{2,3}}[af]?)", code)) for kind in ("sm", "compute"))
    if setting("cuda") or sm or ptx:
        return Needs(device="cuda", cuda=setting("cuda"), sm=sm, ptx=ptx)
    on_cpu = re.search(r"(?m)^cuda\b[^=\n]*=\s*None", version_py) and not setting("xpu")
    return Needs(device="cpu" if on_cpu else None)


def _tensorflow(build_info: str, cuda_config: str, rocm_config: str) -> Needs:
    def built_for(toolkit: str) -> str | None:
        return _find(rf"is_{toolkit}_build\W{{1,5}}(True|False)", build_info)

    if built_for("rocm") == "True":
        code = _find(r"^#define TF_ROCM_VERSION (\d{5,6})\b", rocm_config)
        return Needs(device="rocm", rocm=code and f"{int(code[:-4])}.{int(code[-4:-2])}")
    if built_for("cuda") != "True":
        # Before `is_rocm_build` existed, a ROCm build was one that is not for CUDA.
        return Needs(device="cpu" if built_for("cuda") and (built_for("rocm") or not rocm_config) else None)
    cuda = _find(r"""'cuda_version'\W{1,5}(\d[\d.]*)""", build_info) or _find(r'TF_CUDA_VERSION "(\d.*)"', cuda_config)
    cudnn = _find(r"cudnn_version\w*\W{1,5}(\d[\d.]*)", build_info) or _find(r'TF_CUDNN_VERSION "(\d.*)"', cuda_config)
    needs = Needs(device="cuda", cuda=cuda and short(cuda), cudnn=cudnn)
    if listed := _find(r"cuda_compute_capabilities\W{1,5}?\[([^]]+)\]", build_info):
        # "compute_80" asks for a cubin and for PTX.
        sm, ptx = (in_order(re.findall(rf"{kind}_(\d{{2,3}}[af]?)", listed)) for kind in ("(?:sm|compute)", "compute"))
        return replace(needs, sm=sm, ptx=ptx)
    listed = _find(r"^#define TF_CUDA(?:_COMPUTE)?_CAPABILITIES (.*)", cuda_config) or ""
    sm = in_order(re.findall(r"\b\d{2,3}[af]?\b", listed.replace(".", "")))
    return replace(needs, sm=sm, unseen=("ptx",) if sm else ())


def in_order(targets: list[str]) -> tuple[str, ...]:
    """Without repeats, oldest first: "75" before "100", "gfx90a" before "gfx1030"."""

    def age(target: str) -> tuple[tuple[int, ...], str]:
        processor = re.match(r"gfx(\d{1,2})([0-9a-f]{2})\b", target)
        return ((int(processor[1]), int(processor[2], 16)) if processor else number(target[:20])), target

    return tuple(sorted(set(targets), key=age))
