"""--fix against loopback indexes with the vendors' layout, where the right build is not PyPI's."""

import sys
from pathlib import Path

from gpurig.host.environment import Environment
from tests.doctor.helpers import complaints, distribution, doctor, said, uv, venv
from tests.support.cli import gpurig, versions
from tests.support.index import FRAMEWORK
from tests.support.loopback import indexes, pascal, server  # noqa: F401 - fixtures


def install(env: Path, index: str, *requirements: str) -> None:
    uv("pip", "install", "--no-config", "--python", env, "--no-deps", "--default-index", index, *requirements)


def test_a_build_that_another_installer_swapped_comes_back(indexes, pascal, tmp_path: Path) -> None:  # noqa: F811
    env = tmp_path / "env"
    gpurig("install", "torch", "torchvision", "--env", env, "--yes", *pascal)
    chosen = versions(env)
    assert complaints(doctor("--env", env, *pascal[:2])) == []

    install(env, indexes.pypi, "torch==2.16.0", "torchvision==0.29.2")
    answer = doctor("--env", env, *pascal[:2])
    assert ("warning", "environment-drift") in complaints(answer)
    assert "gpurig installed torch 2.14.1+cu126; now it is 2.16.0" in str(answer)
    assert complaints(doctor("--env", env, "--fix", "--yes", *pascal[:2])) == []
    assert versions(env) == chosen


def test_a_companion_comes_from_the_index_of_the_installed_torch(indexes, pascal, tmp_path: Path) -> None:  # noqa: F811
    env = venv(tmp_path / "env")
    install(env, f"{indexes.pytorch}/cu126", "torch")
    install(env, indexes.pypi, "torchvision")
    assert complaints(doctor("--env", env, "--fix", "--yes")) == []
    assert versions(env) == {"torch": "2.14.1+cu126", "torchvision": "0.29.1+cu126"}


def test_no_companion_is_guessed_for_a_nightly(indexes, tmp_path: Path) -> None:  # noqa: F811
    env = venv(tmp_path / "env")
    site = Environment(env).site_packages
    distribution(site, "torch", "2.14.0.dev20260701+cu126", {"torch/__init__.py": ""})
    distribution(site, "torchvision", "0.20.1", {}, "torch==2.5.1")
    assert gpurig("doctor", "--env", env, "--fix", "--yes", "--json", code=3).causes == ["companion-mismatch"]
    assert versions(env)["torchvision"] == "0.20.1"


def test_a_cpu_build_gives_way_to_the_gpu_build_of_its_release(indexes, pascal, tmp_path: Path) -> None:  # noqa: F811
    indexes.torch("cu126", "2.13.0")
    env = venv(tmp_path / "env")
    files = {"torch/__init__.py": FRAMEWORK.format(version="2.13.0+cpu", fate=""), "torch/version.py": "cuda = None"}
    site = Environment(env).site_packages
    distribution(site, "torch", "2.13.0+cpu", files | {"torch/lib/libtorch_cpu.so": ""})
    (site / "torch/lib/libtorch_cpu.so").write_bytes(Path(sys.executable).read_bytes())
    assert "will not use GeForce GTX 1060" in said(doctor("--env", env, *pascal[:2]))
    assert complaints(doctor("--env", env, "--fix", "--yes", *pascal[:2])) == []
    assert versions(env)["torch"] == "2.13.0+cu126"
