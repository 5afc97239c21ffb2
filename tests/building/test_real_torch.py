"""PyTorch 2.6's real source, to a wheel for the CPU, which takes two hours on two cores, and to a few objects for GPUs.

Debian's copy has no submodules, so it is built with Debian's patches and libraries, in a Debian 13 root of its own.
"""

import json
import re
import subprocess
from functools import partial
from pathlib import Path

import pytest

from tests.building.debian import debian_source, enter_root
from tests.building.helpers import cuobjdump, log_in, offload_targets, started, wait_for, working_in
from tests.support.cli import gpurig
from tests.support.machines import NO_AVX, machine, machine_file
from tests.support.old_machines import python_without_avx

pytestmark = [pytest.mark.slow, pytest.mark.network, pytest.mark.system]

LIBRARIES = """g++ libblas-dev liblapack-dev libcpuinfo-dev libcpp-httplib-dev
libeigen3-dev libfmt-dev libfp16-dev libflatbuffers-dev flatbuffers-compiler-dev libfxdiv-dev libonnx-dev
libprotobuf-dev libprotoc-dev libpsimd-dev libpthreadpool-dev libsleef-dev nlohmann-json3-dev protobuf-compiler
pybind11-dev""".split()  # noqa: SIM905
LEFT_OUT = "DISTRIBUTED FBGEMM ITT KINETO MKLDNN NNPACK PYTORCH_QNNPACK XNNPACK".split()  # noqa: SIM905
ROCM = """g++-14 hipcc libhipblas-dev libhipblaslt-dev libhipcub-dev libhipfft-dev libhiprand-dev libhipsolver-dev
libhipsparse-dev libmiopen-dev librocblas-dev librocprim-dev librocrand-dev librocthrust-dev libroctx-dev
""".split()  # noqa: SIM905


def prepare_source(tmp_path, inside) -> list:
    """As debian/rules does. Returns the arguments that build it."""
    archive, source = debian_source(tmp_path / "debian", "pytorch", "trixie"), tmp_path / "pytorch"
    source.mkdir()
    subprocess.run(["tar", "xf", archive, "--strip-components=1"], cwd=source, check=True)
    subprocess.run(["tar", "xf", next(archive.parent.glob("*.debian.tar.xz"))], cwd=source, check=True)
    for name in (source / "debian/patches/series").read_text().split():
        subprocess.run(["patch", "--silent", "-p1", "-i", f"debian/patches/{name}"], cwd=source, check=True)
    flatc = ["flatc", "--cpp", "--gen-mutable", "--scoped-enums", "mobile_bytecode.fbs"]
    subprocess.run([*inside, *flatc], cwd=source / "torch/csrc/jit/serialization", check=True)
    settings = ["USE_SYSTEM_LIBS=ON", "ONNX_NAMESPACE=onnx", *(f"USE_{part}=0" for part in LEFT_OUT)]
    return ["build", "torch", "--source", source, "--python", "3.11", "--yes", *(f"--set={each}" for each in settings)]


def compile_some(arguments, inside, cache, *endings) -> list[Path]:
    """Stop the build once it compiles, and make only the objects with these endings, by its commands and variables."""
    with started(*arguments, "--system-compiler", "--jobs=1", prefix=inside) as build:
        wait_for(lambda: list(cache.glob("builds/*/source/build/c10/**/*.cpp.o")), build)
        ninja = next(pid for pid, name in working_in(cache).items() if name == "ninja")
        variables = dict(each.split("=", 1) for each in Path(f"/proc/{ninja}/environ").read_text().split("\0")[:-1])
        build.terminate()
    wait_for(lambda: not working_in(cache))

    folder = next(cache.glob("builds/*/source/build"))
    run = partial(subprocess.check_output, cwd=folder, env=variables, text=True)
    targets = [line.partition(":")[0] for line in run([*inside, "ninja", "-t", "targets", "all"]).splitlines()]
    objects = [next(target for target in targets if target.endswith(ending)) for ending in endings]
    for target in objects:
        (folder / target).parent.mkdir(parents=True, exist_ok=True)
        run([*inside, "sh", "-c", run([*inside, "ninja", "-t", "commands", "-s", target])])
    return [folder / target for target in objects]


def test_for_a_cpu_without_avx_it_resumes_and_verifies_on_one(tmp_path, cache):
    inside = enter_root("trixie", [*LIBRARIES, "qemu-user"], tmp_path, cache)
    nehalem = ["--machine", machine_file(tmp_path / "nehalem.json", system="trixie", flags=NO_AVX)]
    arguments = [*prepare_source(tmp_path, inside), *nehalem, "--device", "cpu", "--system-compiler", "--json"]
    with started(*arguments, prefix=inside) as build:
        wait_for(lambda: len(list(cache.glob("builds/*/source/build/c10/**/*.cpp.o"))) >= 3, build)
        build.terminate()
        build.wait()
    wait_for(lambda: not working_in(cache))

    (wheel,) = gpurig(*arguments, prefix=inside).json["wheels"]

    assert wheel["verdict"] == "fits"
    assert log_in(cache).count("Configuring done") == 1
    gpurig("install", wheel["path"], *nehalem, "--env", "old", "--python", "3.11", "--yes", prefix=inside)
    python_without_avx(tmp_path / "old")
    assert "works on the CPU" in gpurig("verify", "--env", "old", prefix=inside).stdout


def test_for_cuda_to_a_kernel_for_the_one_target(tmp_path, cache, monkeypatch):
    inside = enter_root("trixie", [*LIBRARIES, "g++-13"], tmp_path, cache)
    monkeypatch.setenv("CXX", "g++-13")
    ampere = machine_file(tmp_path / "ampere.json", "RTX 3060", system="trixie", driver="550.54.14")
    arguments = [*prepare_source(tmp_path, inside), "--machine", ampere]
    assert "older glibc" in gpurig(*arguments, "--system-compiler", code=4, prefix=inside).stderr

    # Debian's libraries need the system's compiler, so it gets a glibc header without what clashes with CUDA 12.
    header = subprocess.check_output([*inside, "cat", "/usr/include/x86_64-linux-gnu/bits/mathcalls.h"], text=True)
    (tmp_path / "include/bits").mkdir(parents=True)
    (tmp_path / "include/bits/mathcalls.h").write_text(re.sub(r".*\((cospi|sinpi),.*", "", header))
    arguments.append(f"--set=CPLUS_INCLUDE_PATH={tmp_path / 'include'}")

    kernel, *_ = compile_some(arguments, inside, cache, "/AbsKernel.cu.o", "/CUDABlas.cpp.o", "/Descriptors.cpp.o")

    assert cuobjdump(cache, kernel) == {"sm_86.cubin"}
    assert re.search(r"USE_CUDNN\s*: (ON|1)", log_in(cache))


def test_for_a_distributions_rocm_to_a_kernel_for_the_one_target(tmp_path, cache, monkeypatch):
    inside = enter_root("sid", [*LIBRARIES, *ROCM], tmp_path, cache)
    monkeypatch.setenv("CXX", "g++-14")
    described = machine("RX 6800", rocm={"version": "6.4.3"}) | {"os": {"id": "debian", "version": "14"}}
    (tmp_path / "navi.json").write_text(json.dumps(described))
    arguments = [*prepare_source(tmp_path, inside), "--machine", "navi.json", "--set=USE_NCCL=0"]  # sid's RCCL is 5.4

    # Tunable.cpp includes rocm-core's header.
    kernel, _ = compile_some(arguments, inside, cache, "_AbsKernel.hip.o", "/Tunable.cpp.o")

    assert offload_targets(kernel) == ["gfx1030"]


def test_for_rocm_through_hipify_to_where_cmake_finds_it_missing(tmp_path, cache):
    """The ROCm is a stand-in with nothing but a version, and a hipcc that does nothing."""
    inside = enter_root("trixie", LIBRARIES, tmp_path, cache)
    arguments = prepare_source(tmp_path, inside)
    rocm = tmp_path / "rocm"
    for name, text in ((".info/version", "6.4.2-120\n"), ("bin/hipcc", "#!/bin/sh\n")):
        (rocm / name).parent.mkdir(parents=True)
        (rocm / name).write_text(text)
        (rocm / name).chmod(0o755)
    mi210 = machine_file(tmp_path / "mi210.json", "MI210", system="trixie", rocm={"version": "6.4.2"})

    ran = gpurig(*arguments, "--machine", mi210, "--json", code=4, prefix=inside, ROCM_PATH=str(rocm))

    assert ran.causes == ["toolkit-not-found"]
    source = next(cache.glob("builds/*/source"))
    assert "hipMalloc" in (source / "c10/hip/HIPCachingAllocator.cpp").read_text()
    assert not list(source.glob("build/c10/**/*.o")), "it must not go on to compile for the CPU"
