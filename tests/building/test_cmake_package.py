"""A small package that needs no torch: for CUDA, for HIP, through sccache, and on two distcc workers."""

import json
import os
import shutil
import socket
import subprocess
import zipfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.building.debian import enter_root
from tests.building.helpers import PROJECTS, cuobjdump, offload_targets, wait_for
from tests.support.cli import gpurig, python_says
from tests.support.machines import machine, machine_file

pytestmark = [pytest.mark.slow, pytest.mark.network]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch) -> Path:
    folder = shutil.copytree(PROJECTS / "small_cmake", tmp_path / "scaler")
    monkeypatch.setenv("GPURIG_PACKAGE_PATH", str(folder / "catalog"))
    return folder


def build(described: Path, **options) -> dict:
    arguments = ["scaler", "--source", "./scaler", "--python", "3.11", "--machine", described, "--jobs", "2"]
    return gpurig("build", *arguments, "--yes", "--json", **options).json


def library_in(built: dict) -> Path:
    with zipfile.ZipFile(built["wheels"][0]["path"]) as file:
        return Path(file.extract("scaler/libscaler.so", "unpacked"))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def test_for_cuda_it_installs_with_the_runtime_that_it_links(tmp_path, cache):
    described = machine_file(tmp_path / "ampere.json", "RTX 3060", system="bookworm", driver="550.54.14")

    built = build(described)

    assert cuobjdump(cache, library_in(built)) == {"sm_86.cubin"}
    gpurig("install", built["wheels"][0]["path"], "--machine", described, "--env", "env", "--python", "3.11", "--yes")
    said = python_says(tmp_path / "env", "import scaler; print(scaler.twice(4), open('/proc/self/maps').read())")
    assert said.startswith("8 ")
    assert "site-packages/nvidia/cuda_runtime/lib/libcudart" in said


@pytest.mark.system
def test_for_hip_with_a_distributions_rocm(tmp_path, cache):
    inside = enter_root("sid", ["g++", "hipcc", "libamdhip64-dev"], tmp_path, cache)
    described = machine("RX 6800", rocm={"version": "6.4.3"}) | {"os": {"id": "debian", "version": "14"}}
    (tmp_path / "navi.json").write_text(json.dumps(described))

    library = library_in(build(tmp_path / "navi.json", prefix=inside))

    assert offload_targets(library) == ["gfx1030"]


def test_a_second_build_takes_its_host_and_gpu_objects_from_sccache(tmp_path, cache, project):
    described = machine_file(tmp_path / "ampere.json", "RTX 3060", system="bookworm", driver="550.54.14")
    add_sources(project, 1)
    variables = {"SCCACHE_DIR": str(tmp_path / "shared"), "SCCACHE_SERVER_PORT": str(free_port())}

    def sccache(*arguments: str) -> str:
        program = shutil.which("sccache") or next(cache.glob("toolchains/*/bin/sccache"))
        return subprocess.check_output([program, *arguments], env=os.environ | variables, text=True)

    try:
        build(described, **variables)
        shutil.rmtree(cache / "wheels")
        sccache("--zero-stats")
        built = build(described, **variables)
        hits = json.loads(sccache("--show-stats", "--stats-format=json"))["stats"]["cache_hits"]["counts"]
    finally:
        sccache("--stop-server")

    assert hits["C/C++"] and hits["CUDA"]
    assert cuobjdump(cache, library_in(built)) == {"sm_86.cubin"}


def add_sources(project: Path, count: int) -> None:
    for index in range(count):
        code = f"#include <regex>\nbool has{index}(const char* s) {{ return regex_match(s, std::regex(s)); }}\n"
        (project / f"more{index}.cpp").write_text(code)
        with (project / "CMakeLists.txt").open("a") as file:
            file.write(f"target_sources(scaler PRIVATE more{index}.cpp)\n")


@pytest.mark.system
def test_two_distcc_workers_share_the_files(tmp_path, cache, project):
    described, ports = machine_file(tmp_path / "plain.json", system="bookworm"), [free_port(), free_port()]
    variables = {"DISTCC_HOSTS": " ".join(f"127.0.0.1:{port}/1" for port in ports)}

    # No worker is up yet.
    alone = build(described, **variables, DISTCC_DIR=str(tmp_path))
    assert any("distcc" in finding["summary"] for finding in alone["findings"])

    add_sources(project, 3)
    (tmp_path / "compilers").write_text("".join(f"{path}\n" for path in cache.glob("toolchains/*/bin/*-linux-gnu-g++")))
    logs = [tmp_path / f"{port}.log" for port in ports]
    with ExitStack() as workers:
        for port, log in zip(ports, logs, strict=True):
            # As root it would become nobody, who cannot read the toolchain.
            command = ["unshare", "--map-user=1000", "distccd", "--daemon", "--no-detach", "--jobs=1", f"--port={port}"]
            command += ["--listen=127.0.0.1", "--allow=127.0.0.1", "--log-stderr", "--log-level=info"]
            own = os.environ | {"DISTCC_CMDLIST": str(tmp_path / "compilers")}
            with log.open("w") as file:
                worker = workers.enter_context(subprocess.Popen(command, env=own, stderr=file, start_new_session=True))
            workers.callback(worker.terminate)
            wait_for(lambda log=log: "listening" in log.read_text(), worker)
        (tmp_path / "fresh").mkdir()  # distcc avoids a worker for a minute after it failed
        shared = build(described, **variables, DISTCC_DIR=str(tmp_path / "fresh"))

    assert not any("distcc" in finding["summary"] for finding in shared["findings"])
    assert all("COMPILE_OK" in log.read_text() and "more" in log.read_text() for log in logs)
