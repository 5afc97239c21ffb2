"""Wheels, conda packages and folders: what is declared, what is measured, and what is admitted to be unseen."""

import bz2
import io
import json
import tarfile
import zipfile
from functools import cache

import pytest

from gpurig.binary.conda import read_conda_package
from gpurig.binary.wheel import read_installed, read_wheel
from gpurig.binary.zstd import ZstdFile
from gpurig.core.needs import Needs
from tests.binary import builders
from tests.binary.builders import NEEDS_GLIBC_2_25, PLAIN, compiled, cuda_library, hip_library, padded, torch_files

pytestmark = pytest.mark.system

BUILD_INFO = "tensorflow/python/platform/build_info.py"
CUDA_CONFIG = "tensorflow/include/third_party/gpus/cuda/cuda_config.h"
EXTENSION = """
#include <string>
namespace c10 { void warn(const std::string &); }
void call() { c10::warn("x"); }
"""


def needs(files, budget=None, **options) -> Needs:
    return read_wheel(io.BytesIO(builders.wheel(files, **options)), "demo.whl", budget=budget).needs


@pytest.mark.parametrize("flags", [("sse4_2", "avx2"), (), None])
def test_a_wheel_that_gpurig_compiled_states_its_cpu_flags(flags):
    record = json.dumps({"schema": 1, "cpu_flags": flags}, indent=2).encode()
    assert needs(torch_files() | {"demo-1.0.dist-info/gpurig-build.json": record}).cpu_flags == flags


@pytest.mark.parametrize("compression", [zipfile.ZIP_DEFLATED, zipfile.ZIP_STORED])
def test_torch_is_read_from_its_declarations(compression):
    pin = 'Requires-Dist: nvidia-cudnn-cu12==9.5.1.17; platform_system == "Linux"\n'
    found = needs(torch_files(), metadata=pin, compression=compression)
    assert (found.cuda, found.cudnn, found.sm, found.ptx) == ("12.6", "9.5.1", ("50", "90"), ("90",))
    assert found.glibc == "2.25"
    assert needs(torch_files(cuda=None)).device == "cpu"


def test_rocm_torch_has_its_own_targets_and_those_of_rocblas():
    found = needs(
        {
            "torch/version.py": "cuda = None\nhip = '6.2.41133-dd7f95766'\n",
            "torch/lib/libtorch_hip.so": hip_library(("gfx906 gfx1030", 0)),
            "torch/lib/librccl.so": hip_library(("gfx1030", 3)),
            "torch/lib/rocblas/library/TensileLibrary_lazy_gfx1030.dat": "",
            "torch/lib/rocblas/library/TensileLibrary_Type_HH_fallback_gfx90a-xnack-.hsaco": "",
            "torch/lib/hipblaslt/library/TensileLibrary_lazy_gfx942.dat": "",
        }
    )
    assert (found.rocm, found.gfx, found.rocblas) == ("6.2", ("gfx906", "gfx1030"), ("gfx90a", "gfx1030"))


def test_tensorflow_compute_entries_mean_a_cubin_and_ptx():
    info = (
        "[('cuda_compute_capabilities', ['sm_60', 'compute_80']), ('cuda_version', '12.5.1'), ('is_cuda_build', True)]"
    )
    found = needs({BUILD_INFO: info})
    assert (found.cuda, found.sm, found.ptx) == ("12.5", ("60", "80"), ("80",))


@pytest.mark.parametrize(
    "line", ['_CAPABILITIES CudaVersion("7.5"),CudaVersion("8.0")', "_COMPUTE_CAPABILITIES 75, 80"]
)
def test_tensorflow_s_header_names_cubins_and_its_ptx_is_sought_in_the_code(line):
    files = {BUILD_INFO: "is_cuda_build = True", CUDA_CONFIG: f"#define TF_CUDA{line}\n"}
    assert (needs(files).sm, needs(files).unseen) == (("75", "80"), ("ptx",))
    with_code = needs({**files, "tensorflow/contrib/_gru_ops.so": cuda_library("sm_75 sm_80 compute_80")})
    assert (with_code.ptx, with_code.unseen) == (("80",), ())


def test_a_spent_budget_gives_floors_but_no_guess_at_the_device():
    files = {"demo/_C.so": compiled(padded(NEEDS_GLIBC_2_25))}
    cheap = needs(files, budget=0)
    assert (cheap.glibc, cheap.device) == ("2.25", None)
    assert "targets" in cheap.unseen
    assert (needs(files).device, needs(files).unseen) == ("cpu", ())


def test_the_floor_is_the_highest_of_all_members_but_tests_and_stubs():
    newer = compiled(NEEDS_GLIBC_2_25)
    assert needs({"demo/_C.so": compiled(), "demo.libs/libgomp-a1.so.1": newer}).glibc == "2.25"
    assert needs({"demo/_C.so": compiled(), "demo/test/libx.so": newer}).glibc == "2.2.5"


@pytest.mark.parametrize(
    ("member", "tag", "python"),
    [
        ("_C.cpython-35m-x86_64-linux-gnu.so", "cp36-cp36m-linux_x86_64", "3.5"),
        ("_C.so", "cp310-cp310-linux_x86_64", "3.10"),
        ("_C.abi3.so", "cp39-abi3-linux_x86_64", "3.9.."),
        ("_C.cpython-312-x86_64-linux-gnu.so", "cp39-abi3-linux_x86_64", "3.12"),
        ("libplain.so", "py3-none-linux_x86_64", None),
        ("_speedups.cpython-38-x86_64-linux-gnu.so", "py3-none-any", None),
    ],
)
def test_the_real_python(member, tag, python):
    assert needs({f"demo/{member}": compiled()}, tag=tag).python == python


@pytest.mark.parametrize(
    ("version", "metadata", "torch", "abi"),
    [
        ("2.7.4+cu12torch2.5cxx11abiFALSE", "Requires-Dist: torch\n", "2.5", False),
        ("2.1.2+pt210cu128", "", "2.10", True),
        ("0.22.1", "Requires-Dist: torch (==2.7.1)\n", "2.7.1", True),
        ("1.0", "Requires-Dist: torch>=2\nRequires-Dist: torch==2.1; extra == 'old'\n", None, True),
    ],
)
def test_the_torch_of_an_extension(version, metadata, torch, abi):
    c10 = compiled(PLAIN, "-Wl,-soname,libc10.so")
    library = compiled(
        EXTENSION, f"-D_GLIBCXX_USE_CXX11_ABI={int(abi)}", "-Wl,--no-as-needed", str(c10), compiler="g++"
    )
    found = needs({"demo/_C.so": library}, version=version, metadata=metadata)
    assert (found.torch, found.cxx11_abi, found.libraries) == (torch, abi, ("libc10.so",))


def test_zip64_records_and_a_comment(monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 100)
    packed = io.BytesIO(builders.wheel({"demo/_C.so": compiled(NEEDS_GLIBC_2_25)}))
    with zipfile.ZipFile(packed, "a") as archive:
        archive.comment = b"x" * 5000
    assert b"PK\6\6" in packed.getvalue()
    assert read_wheel(packed, "demo.whl").needs.glibc == "2.25"


def test_an_installed_package_reads_as_its_wheel(tmp_path):
    packed = builders.wheel({"demo/_C.so": cuda_library("sm_75 sm_80 compute_80")})
    zipfile.ZipFile(io.BytesIO(packed)).extractall(tmp_path)
    assert read_installed(tmp_path / "demo-1.0.dist-info") == read_wheel(io.BytesIO(packed), "demo.whl")


def tar_of(files: dict[str, bytes]) -> bytes:
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as tar:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))
    return packed.getvalue()


@cache
def conda_package(suffix: str) -> bytes:
    index = {"name": "demo", "version": "1", "depends": ["__glibc >=2.28,<3.0.a0", "python_abi 3.12.* *_cp312"]}
    parts = {
        "info": {"info/index.json": json.dumps(index).encode()},
        "pkg": {"lib/libdemo.so": cuda_library("sm_75 sm_80 compute_80").read_bytes()},
    }
    if suffix == ".tar.bz2":
        return bz2.compress(tar_of(parts["info"] | parts["pkg"]))
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for part, files in parts.items():
            with archive.open(zipfile.ZipInfo(f"{part}-demo.tar.zst"), "w") as member, ZstdFile(member, "w") as stream:
                stream.write(tar_of(files))
    return packed.getvalue()


@pytest.mark.parametrize("suffix", [".conda", ".tar.bz2"])
def test_conda_packages(suffix):
    found = read_conda_package(io.BytesIO(conda_package(suffix)), f"demo{suffix}").needs
    assert (found.glibc, found.python, found.sm) == ("2.28", "3.12", ("75", "80"))
