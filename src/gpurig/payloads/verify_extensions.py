"""Compute with the packages that extend PyTorch, each with a kernel of its own, against double precision on the CPU."""

import glob
import importlib
import importlib.util
import os
import re
import shutil
import sysconfig
from typing import Any, Callable, Iterable, List, Optional

from .protocol import HALF, SINGLE, Check, Member, SystemPackageError, UntestedError, WrongDeviceError, verify_member
from .verify_torch import find_build, list_gpus, select_device

# Triton reads a kernel's source from its file.
_TRITON_KERNEL = """
import triton
import triton.language as tl

@triton.jit
def kernel(x, y, out, SIZE: tl.constexpr):
    at = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    tl.store(out + at, tl.load(x + at) * 2 + tl.load(y + at))
"""


def main(device: str, first: int, companions: List[str], member: str) -> None:
    verify_member(globals()[member], device, first)


class _Extension(Member):
    name = ""  # of its check
    tolerance = SINGLE

    def __init__(self, device: str) -> None:
        if not importlib.util.find_spec("torch"):
            raise UntestedError("its check needs torch")
        self.torch = importlib.import_module("torch")
        super().__init__(device)

    def gpus(self) -> List[str]:
        if find_build(self.torch) == "cpu":
            return []
        return [name for name, _ in list_gpus(self.torch)]

    def checks(self, gpu: Optional[int]) -> Iterable[Check]:
        self.place = select_device(self.torch, gpu)
        return [(self.name, self.tolerance, self.compute)]

    def compute(self) -> float:
        raise NotImplementedError

    def inputs(self, *shapes: Any, half: bool = False) -> List[Any]:
        self.torch.manual_seed(0)
        precision = self.torch.float16 if half else self.torch.float32
        return [(self.torch.rand(shape) * 2 - 1).to(self.place, precision) for shape in shapes]

    def tensor(self, values: Any) -> Any:
        return self.torch.tensor(values, device=self.place)

    def error(self, found: Any, right: Any) -> float:
        if found.device.type != self.place.type:
            raise WrongDeviceError("the result is on " + str(found.device))
        if found.shape != right.shape:
            return float("inf")
        return float((_exact(found) - _exact(right)).abs().max() / _exact(right).abs().max())


def _exact(tensor: Any) -> Any:
    return tensor.detach().cpu().double()


class _Attention(_Extension):
    name, tolerance, needs_gpu = "attention", HALF, True

    def compute(self) -> float:
        values = self.inputs(*[(1, 128, 2, 64)] * 3, half=True)  # batch, position, head, feature
        query, key, value = [_exact(each).transpose(1, 2) for each in values]
        right = (query @ key.transpose(2, 3) / 8).softmax(-1) @ value
        return self.error(self.attend(*values), right.transpose(1, 2))

    def attend(self, query: Any, key: Any, value: Any) -> Any:
        raise NotImplementedError


class FlashAttention(_Attention):
    module = "flash_attn"

    def attend(self, query: Any, key: Any, value: Any) -> Any:
        if not self.package.__version__.startswith(("0.", "1.")):
            return self.package.flash_attn_func(query, key, value)
        # Version 1, the last with Turing's kernels, takes the batch as one sequence and the bounds of its parts.
        attend = importlib.import_module("flash_attn.flash_attn_interface").flash_attn_unpadded_func
        length = query.shape[1]
        bounds = self.tensor([0, length]).int()
        return attend(query[0], key[0], value[0], bounds, bounds, length, length, 0.0)[None]


class Xformers(_Attention):
    module = "xformers"

    def attend(self, query: Any, key: Any, value: Any) -> Any:
        return importlib.import_module("xformers.ops").memory_efficient_attention(query, key, value)


class SageAttention(_Attention):
    module, tolerance = "sageattention", 0.1  # it rounds to 8 bits

    def attend(self, query: Any, key: Any, value: Any) -> Any:
        # Version 1 subtracts the mean from the keys in place, which the softmax cancels.
        return _with_triton(lambda: self.package.sageattn(query, key, value, tensor_layout="NHD"))


class _Activation(_Extension):
    name, tolerance, needs_gpu = "gated activation", HALF, True

    def compute(self) -> float:
        (values,) = self.inputs((32, 256), half=True)
        gate, rest = _exact(values).chunk(2, -1)
        return self.error(self.activate(values), gate * gate.sigmoid() * rest)

    def activate(self, values: Any) -> Any:
        raise NotImplementedError


class Vllm(_Activation):
    module = "vllm"

    def activate(self, values: Any) -> Any:
        # vLLM only logs that its kernels did not load.
        for path in sorted(glob.glob(os.path.join(glob.escape(self.package.__path__[0]), "_C*.so"))):
            importlib.import_module("vllm." + os.path.basename(path).partition(".")[0])
        found = self.torch.empty_like(values[:, :128]).contiguous()
        operator = getattr(self.torch.ops._C, "silu_and_mul", None)
        if operator is None:
            raise UntestedError("this release lacks the operator that gpurig tries")
        operator(found, values)
        return found


class Sglang(_Activation):
    module = "sgl_kernel"

    def activate(self, values: Any) -> Any:
        return self.package.silu_and_mul(values)


class FlashInfer(_Activation):
    module = "flashinfer"

    def activate(self, values: Any) -> Any:
        try:
            return self.package.silu_and_mul(values)
        except Exception:
            home = importlib.import_module("torch.utils.cpp_extension").CUDA_HOME
            if not shutil.which("nvcc", path=os.path.join(home, "bin") if home else None):
                raise SystemPackageError(
                    "It compiles its kernels with nvcc. Install the CUDA toolkit of torch's major version."
                ) from None
            raise


class Triton(_Extension):
    module, name, needs_gpu = "triton", "kernel", True

    def compute(self) -> float:
        with open("gpurig_kernel.py", "w") as file:  # the working folder is a temporary one
            file.write(_TRITON_KERNEL)
        importlib.invalidate_caches()
        kernel = importlib.import_module("gpurig_kernel").kernel
        x, y, found = self.inputs(1024, 1024, 1024)
        _with_triton(lambda: kernel[(4,)](x, y, found, SIZE=256))
        return self.error(found, _exact(x) * 2 + _exact(y))


def _with_triton(launch: Callable[[], Any]) -> Any:
    try:
        return launch()
    except Exception:
        if os.name != "posix":  # Triton for Windows brings a compiler
            raise
        if not any(map(shutil.which, (os.environ.get("CC", "gcc"), "gcc", "clang"))):
            raise SystemPackageError("Triton compiles with the system's C compiler. Install gcc.") from None
        if not os.path.exists(os.path.join(sysconfig.get_paths()["include"], "Python.h")):
            raise SystemPackageError("Triton compiles against Python's headers. Install python3-dev.") from None
        raise


class Bitsandbytes(_Extension):
    module = "bitsandbytes"

    def __init__(self, device: str) -> None:
        super().__init__(device)
        if device == "cpu" and not importlib.util.find_spec("bitsandbytes.backends"):
            raise UntestedError("before 0.46 it computes only on a GPU")

    def checks(self, gpu: Optional[int]) -> Iterable[Check]:
        self.place = select_device(self.torch, gpu)
        return [("4-bit rounding", SINGLE, self.rounding), ("4-bit product", HALF, self.product)]

    def rounding(self) -> float:
        """The error beyond half of the widest step between NF4's 16 levels, which is 0.304."""
        (weights,) = self.inputs((128, 256))
        functional = self.package.functional
        found = functional.dequantize_4bit(*functional.quantize_4bit(weights, quant_type="nf4"))
        return max(self.error(found, weights) - 0.152, 0)

    def product(self) -> float:
        weights, values = self.inputs((128, 256), (8, 256))
        packed, state = self.package.functional.quantize_4bit(weights, quant_type="nf4")
        right = _exact(values) @ _exact(self.package.functional.dequantize_4bit(packed, state)).t()
        return self.error(self.package.matmul_4bit(values, packed.t(), quant_state=state), right)


class DeepSpeed(_Extension):
    """Its engine, without the operators that it would first have to compile."""

    module, name = "deepspeed", "training step"

    def __init__(self, device: str) -> None:
        if device == "cpu":
            os.environ["DS_ACCELERATOR"] = "cpu"
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        super().__init__(device)

    def gpus(self) -> List[str]:
        return super().gpus()[:1]  # a process has one

    def compute(self) -> float:
        torch = self.torch
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
        (values,) = self.inputs((8, 16))
        model = torch.nn.Linear(16, 4, bias=False)
        start = _exact(model.weight)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        settings = {"train_batch_size": 8, "gradient_clipping": 0.0}
        engine = self.package.initialize(model=model, optimizer=optimizer, config=settings)[0]
        engine.backward((engine(values) ** 2).sum() / 2)
        engine.step()
        return self.error(model.weight, start - 0.1 * start @ _exact(values).t() @ _exact(values))


class TorchScatter(_Extension):
    module, name = "torch_scatter", "scatter"

    def compute(self) -> float:
        (values,) = self.inputs(64)
        found = self.package.scatter_max(values, self.tensor([at // 8 for at in range(64)]))[0]
        return self.error(found, _exact(values).view(8, 8).max(1)[0])


class TorchSparse(_Extension):
    module, name = "torch_sparse", "sparse product"

    def compute(self) -> float:
        left, right = self.inputs((32, 48), (48, 16))
        left = left.clamp(min=0)
        return self.error(self.package.SparseTensor.from_dense(left).matmul(right), _exact(left) @ _exact(right))


class TorchCluster(_Extension):
    module, name = "torch_cluster", "nearest neighbours"

    def compute(self) -> float:
        points, queries = self.inputs((64, 3), (16, 3))
        right = self.torch.cdist(_exact(queries), _exact(points)).argmin(1)
        return self.error(self.package.knn(points, queries, 1)[1], right)


class TorchSplineConv(_Extension):
    module, name = "torch_spline_conv", "spline basis"

    def compute(self) -> float:
        """Between two knots, the linear basis at x is 1 - x and x."""
        places = self.inputs((16, 1))[0].abs()
        found = self.package.spline_basis(places, self.tensor([2]), self.tensor([1]).byte(), 1)[0]
        return self.error(found, self.torch.cat([1 - _exact(places), _exact(places)], 1))


class PygLib(_Extension):
    module, name = "pyg_lib", "segment product"

    def compute(self) -> float:
        values, weights = self.inputs((16, 32), (2, 32, 8))
        found = self.package.ops.segment_matmul(values, self.tensor([0, 8, 16]), weights)
        return self.error(found, (_exact(values).view(2, 8, 32) @ _exact(weights)).view(16, 8))


class Mmcv(_Extension):
    module, name = "mmcv", "suppression"

    def __init__(self, device: str) -> None:
        super().__init__(device)
        if not importlib.util.find_spec("mmcv._ext"):
            raise UntestedError("this distribution of it has no operators")

    def compute(self) -> float:
        boxes = self.tensor([[0.0, 0, 10, 10], [1, 1, 11, 11], [20, 20, 30, 30]])
        kept = importlib.import_module("mmcv.ops").nms(boxes, self.tensor([0.8, 0.9, 0.7]), 0.5)[1]
        return self.error(kept, self.torch.tensor([1, 2]))


class TorchCodec(_Extension):
    """A GPU's decoder takes only compressed video, which is too much to write here."""

    module, name, tolerance, uses_gpu = "torchcodec", "decoding", HALF, False

    def __init__(self, device: str) -> None:
        try:
            super().__init__(device)
        except (OSError, RuntimeError) as failure:
            self.blame_ffmpeg(failure)
            raise

    def blame_ffmpeg(self, failure: Exception) -> None:
        """It tries a library for each release of FFmpeg. Only if each fails for want of FFmpeg is that the cause."""
        missing = re.findall(
            r"(?:Library not loaded: \S*?)?(\w+)(?:\.so[\d.]*: cannot open|[\d.]*\.dylib\s)", str(failure)
        )
        if missing and all(name.startswith(("libav", "libsw")) for name in missing) and "symbol" not in str(failure):
            raise SystemPackageError("It decodes with FFmpeg's shared libraries. Install ffmpeg.") from None

    def compute(self) -> float:
        greys = [16, 89, 162, 235]  # video's black is 16, and its white 235
        with open("grey.y4m", "wb") as file:
            file.write(b"YUV4MPEG2 W64 H64 F25:1 Ip A1:1 C420jpeg\n")
            file.writelines(b"FRAME\n" + bytes([grey]) * 4096 + b"\x80" * 2048 for grey in greys)
        decoders = importlib.import_module("torchcodec.decoders")
        if not hasattr(decoders, "VideoDecoder"):
            raise UntestedError("its decoder had another name before 0.1")
        try:
            frames = decoders.VideoDecoder("grey.y4m")[:]
        except (OSError, RuntimeError) as failure:
            self.blame_ffmpeg(failure)
            raise
        return self.error(frames.float().mean((1, 2, 3)), self.tensor([0.0, 85, 170, 255]))
