"""Every wheel beside a framework is judged as `check` judges it, in `plan` and in `install`."""

import pytest

from tests.binary.builders import PLAIN, compiled, cuda_library, save_wheel
from tests.binary.test_packages import EXTENSION
from tests.support.cli import gpurig, versions
from tests.support.index import PYTHON
from tests.support.machines import machine, machine_file, plan_for


def publish(indexes, name, version, library, requires=()):
    files = {f"{name}/_core.so": library.read_bytes()}
    indexes.add("pypi", name, version, requires, files, tag="py3-none-linux_x86_64")


def notes(result):
    return " ".join(finding["summary"] for finding in result.json["findings"])


@pytest.mark.system
def test_an_older_release_with_kernels_for_the_gpu_is_taken(indexes, pascal, tmp_path):
    turing = ["--machine", machine_file(tmp_path / "t4.json", "T4", driver="580.82.07"), "--python", PYTHON]
    publish(indexes, "kernels", "1.0.0", cuda_library("sm_75"))
    publish(indexes, "kernels", "1.1.0", compiled())
    publish(indexes, "kernels", "2.0.0", cuda_library("sm_90"))
    indexes.add("pypi", "app", "1.0", ["kernels"])
    request = ["torch==2.14.1+cu126", "app", *turing, "--json"]
    assert "kernels 1.0.0 is taken instead of 2.0.0. The build has no kernels for" in notes(gpurig("plan", *request))
    gpurig("install", *request, "--yes")
    assert versions(tmp_path / ".venv")["kernels"] == "1.0.0"


@pytest.mark.parametrize("command", [["plan"], ["install", "--yes"]])
@pytest.mark.system
def test_a_package_with_no_release_that_runs_is_refused(indexes, pascal, tmp_path, command):
    publish(indexes, "kernels", "2.0.0", cuda_library("sm_90"))
    result = gpurig(*command, "torch", "kernels", *pascal, "--json", code=3)
    assert (result.json["route"], result.causes) == ("none", ["gpu-arch-not-in-build"])
    assert "kernels 2.0.0 cannot run on this machine" in notes(result)
    assert gpurig("check", "kernels", *pascal, "--json", code=1).causes == result.causes
    assert not (tmp_path / ".venv").exists()


@pytest.mark.system
def test_a_cuda_package_is_refused_on_a_radeon_but_not_for_the_cpu(indexes, tmp_path):
    publish(indexes, "kernels", "2.0.0", cuda_library("sm_90"))
    request = ["torch", "kernels", "--machine", machine_file(tmp_path / "amd.json", "RX 7700"), "--python", PYTHON]
    assert gpurig("plan", *request, "--json", code=3).causes == ["wrong-vendor-build"]
    gpurig("plan", *request, "--device", "cpu")


@pytest.mark.system
def test_a_dependency_of_the_framework_itself_is_replaced(indexes, tmp_path):
    indexes.torch("cpu", "2.14.1", requires=["native"])
    publish(indexes, "native", "1.0", compiled())
    publish(indexes, "native", "2.0", compiled(PLAIN, "-z", "execstack"))
    trixie = machine_file(tmp_path / "trixie.json", system="trixie")
    result = gpurig("install", "torch==2.14.1", "--machine", trixie, "--python", PYTHON, "--yes", "--json")
    assert "native 1.0 is taken instead of 2.0. The build asks for an executable stack" in notes(result)
    assert versions(tmp_path / ".venv")["native"] == "1.0"


@pytest.mark.system
@pytest.mark.parametrize(("abi", "variant"), [(0, "cu124"), (1, "cu126")])
def test_a_named_wheel_gets_the_torch_that_it_was_built_for(indexes, tmp_path, abi, variant):
    c10 = compiled(PLAIN, "-Wl,-soname,libc10.so")
    flags = (f"-D_GLIBCXX_USE_CXX11_ABI={abi}", "-Wl,--no-as-needed", str(c10))
    files = {"mmcv/_ext.so": compiled(EXTENSION, *flags, compiler="g++")}
    wheel = save_wheel(tmp_path, files, "mmcv", metadata="Requires-Dist: torch==2.6.0\n")
    ampere = ["--machine", machine_file(tmp_path / "m.json", "RTX 3060", driver="580.82.07"), "--json"]

    planned = gpurig("plan", "torch", wheel, *ampere)

    torch = planned.json["packages"][0]
    assert (torch["version"], torch["variant"]) == ("2.6.0", variant)
    assert ("than torch 2.6.0+cu126, so that build is not used" in planned.stdout) == (variant == "cu124")
    assert gpurig("plan", "torch==2.8.0", wheel, *ampere, code=3).causes == ["companion-mismatch"]


@pytest.mark.parametrize(
    ("described", "spec", "cause"),
    [
        (machine("RX 6800"), "vllm", "gpu-arch-not-in-build"),
        (machine("A100", system="el8", driver="580.82.07"), "vllm==0.19.1", "glibc-too-old"),
    ],
)
def test_the_catalog_refuses_a_vllm_that_cannot_run(tmp_path, described, spec, cause):
    plan = plan_for(tmp_path, described, spec)
    assert (plan.route, plan.findings[0].cause) == ("none", cause)


def test_the_catalog_steps_back_to_a_vllm_that_runs(tmp_path):
    plan = plan_for(tmp_path, machine("A100", system="el8", driver="580.82.07"), "vllm<0.22")
    (step,) = (step for step in plan.steps if step.purpose == "install")
    assert "vllm==0.21.0" in step.action.builds
