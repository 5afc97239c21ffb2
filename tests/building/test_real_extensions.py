"""Extensions from their real sources. flash-attn 2 takes two hours on two cores, and the others a quarter of one."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from uv import find_uv_bin

from tests.building.debian import debian_source
from tests.building.helpers import cuobjdump
from tests.support.cli import gpurig, python_says
from tests.support.machines import machine_file

pytestmark = [pytest.mark.slow, pytest.mark.network]


def test_torch_scatter_for_an_sm_86_machine(tmp_path, cache):
    machine = machine_file(tmp_path / "ampere.json", "RTX 3060", system="bookworm", driver="595.45.04")
    specs = ["torch-scatter==2.1.2", "--against", "torch==2.16.0", "--python", "3.13"]

    (wheel,) = gpurig("build", *specs, "--machine", machine, "--yes", "--json").json["wheels"]

    assert wheel["verdict"] == "fits"
    with zipfile.ZipFile(wheel["path"]) as file:
        file.extractall(tmp_path / "unpacked")
    libraries = sorted(tmp_path.glob("unpacked/torch_scatter/_s*_cuda.so"))
    assert [cuobjdump(cache, library) for library in libraries] == [{"sm_86.cubin"}] * 3


@pytest.mark.parametrize(
    ("spec", "card", "module", "cubin"),
    [("flash-attn<2", "T4", "flash_attn_cuda", "sm_75"), ("flash-attn==2.8.3", "A100", "flash_attn_2_cuda", "sm_80")],
)
def test_flash_attn_for_one_architecture(tmp_path, cache, spec, card, module, cubin):
    machine = machine_file(tmp_path / "machine.json", card, system="trixie", driver="570.133.20")
    specs = [spec, "--against", "torch==2.6.0", "--python", "3.11"]

    (wheel,) = gpurig("build", *specs, "--machine", machine, "--yes", "--json").json["wheels"]

    assert wheel["verdict"] == "fits"
    with zipfile.ZipFile(wheel["path"]) as file:
        file.extractall(tmp_path / "unpacked")
    assert cuobjdump(cache, next(tmp_path.glob(f"unpacked/{module}*.so"))) == {f"{cubin}.cubin"}


@pytest.mark.system
def test_torchvision_whose_nms_verifies(tmp_path):
    source, environment = debian_source(tmp_path / "debian", "pytorch-vision", "trixie"), tmp_path / "env"
    uv = [find_uv_bin(), "--quiet"]
    install = [*uv, "pip", "install", "--python", environment / "bin/python"]
    subprocess.run([*uv, "venv", "--python", sys.executable, environment], check=True)
    subprocess.run([*install, "torch==2.6.0"], check=True)
    on_cpu = ["--env", environment, "--device", "cpu", "--json"]

    (wheel,) = gpurig("build", "torchvision", "--source", source, "--yes", *on_cpu).json["wheels"]

    assert Path(wheel["path"]).name.startswith("torchvision-0.21.0+cpu-")
    subprocess.run([*install, wheel["path"]], check=True)
    checks = gpurig("verify", *on_cpu).json["results"][0]["checks"]
    assert [check["passed"] for check in checks if check["name"] == "torchvision"] == [True]
    # The codecs came from the toolchain, and have to be inside the wheel.
    code = "import torch, torchvision.io as io; print(io.decode_png(io.encode_png(torch.ones(3, 2, 2).byte())).sum())"
    maps = python_says(environment, f"{code}; print(open('/proc/self/maps').read())")
    assert maps.startswith("tensor(12)")
    assert "torchvision.libs/libpng" in maps
    assert "toolchains" not in maps
