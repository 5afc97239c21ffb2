"""One choice for the whole stack, with the real uv on a loopback index that has the real packages' names and pins."""

import io
import socket
import tarfile
from pathlib import Path

import pytest

from gpurig import GpurigError, Plan
from tests.support.cli import gpurig, versions
from tests.support.index import wheel
from tests.support.machines import machine, plan_for, windows

ADA = machine("RTX 4080", driver="580.82.07")


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("GPURIG_CACHE_DIR", str(tmp_path / "cache"))


def plan(*specs, described=ADA, **options) -> Plan:
    return plan_for(Path.cwd(), described, *specs, **{"route": None, "offline": False, "python": "3.12", **options})


def stack(found: Plan) -> dict[str, tuple[str, str]]:
    return {member.name: (member.version, member.variant) for member in found.stack}


def said(found: Plan) -> str:
    return " ".join(f"{finding.summary} {finding.fix}" for finding in found.findings)


def archive(name: str, version: str, requires=()) -> dict[str, bytes]:
    """Its metadata is of the old kind, which uv does not trust."""
    text = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    text += "".join(f"Requires-Dist: {line}\n" for line in requires)
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        for path, content in {"PKG-INFO": text, "setup.py": "raise SystemExit('a plan ran this')"}.items():
            member = tarfile.TarInfo(f"{name}-{version}/{path}")
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content.encode()))
    return {f"{name}-{version}.tar.gz": packed.getvalue()}


@pytest.fixture
def speech(indexes):
    for name in ("onnxruntime", "onnxruntime-gpu"):
        for version in ("1.26.0", "1.27.0"):
            indexes.add("pypi", name, version)
    indexes.add("pypi", "ctranslate2", "4.6.0")
    indexes.add("pypi", "faster-whisper", "1.2.1", ["ctranslate2>=4.0,<5", "onnxruntime>=1.14,<2"])
    for name in ("cuda-runtime", "cublas", "cudnn", "cufft", "curand", "cuda-nvrtc"):
        indexes.add("pypi", f"nvidia-{name}-cu12", "9.10.2")
    for name, version in {"cuda-runtime": "13.0", "cublas": "13.0", "cufft": "12.0", "curand": "10.4"}.items():
        indexes.add("pypi", f"nvidia-{name}", version)
    indexes.add("pypi", "nvidia-cuda-nvrtc", "13.0")
    indexes.add("pypi", "nvidia-cudnn-cu13", "9.20")


def test_an_indirect_member_sets_the_toolkit_and_only_one_onnxruntime_stays(speech):
    found = stack(plan("torch", "faster-whisper", "onnxruntime-gpu"))
    assert found["torch"][1].startswith("cu12")
    assert (found["ctranslate2"], found["onnxruntime-gpu"]) == (("4.6.0", "cu12"), ("1.26.0", "cu12"))
    assert "onnxruntime" not in found


def test_a_stack_that_does_not_settle_is_called_unknown(speech, monkeypatch):
    assert "did not settle" not in said(plan("torch", "faster-whisper"))
    monkeypatch.setattr("gpurig.prepare.dependencies._MOST_ROUNDS", 1)
    assert "did not settle" in said(plan("torch", "faster-whisper"))


def test_a_pin_that_keeps_a_member_off_the_gpu_is_named(speech):
    found = plan("onnxruntime==1.27.0", described=machine("RX 9060"))
    assert stack(found) == {"onnxruntime": ("1.27.0", "cpu")}
    assert "onnxruntime-migraphx 1.23.2 is built for ROCm 7" in said(found)


@pytest.mark.parametrize(
    ("described", "spec", "summary"),
    [
        (machine("Titan V", driver="580.82.07"), "flash-attn", "flash-attn has no code for"),
        (windows("RX 7600"), "sglang", "sglang has no build for Windows"),
    ],
)
def test_the_obstacle_is_named(indexes, described, spec, summary):
    indexes.server.publish("/simple", "flash-attn", archive("flash_attn", "2.8.3"))
    found = plan("torch", spec, described=described)
    assert (found.route, found.findings[0].package) == ("none", spec)
    assert found.findings[0].summary.startswith(summary)


def test_a_third_partys_wheel_is_offered_and_needs_consent(indexes, monkeypatch):
    indexes.server.publish("/simple", "flash-attn", archive("flash_attn", "2.8.3"))
    asked = ("torch==2.11.0", "flash-attn")
    compiled = plan(*asked, offline=True)
    assert [build.name for build in compiled.builds] == ["flash-attn"]
    assert "add --publisher astral" in said(compiled)
    agreed = plan(*asked, offline=True, publishers=["astral"])
    assert (agreed.builds, agreed.stack[-1].index) == ((), "astral")


def test_a_member_that_is_only_on_its_makers_page_needs_no_index(indexes):
    assert stack(plan("torch==2.11.0", "pyg-lib", offline=True))["pyg-lib"][0] == "0.8.0"


def test_an_ancient_wheel_does_not_outrank_the_source_archives(indexes):
    indexes.server.publish("/simple", "deepspeed", dict([wheel("deepspeed", "0.3.1")]) | archive("deepspeed", "0.16.8"))
    found = stack(plan("deepspeed"))
    assert found["deepspeed"][0] == "0.16.8" and "torch" in found


def test_a_wheel_counts_beside_its_source_archive(indexes):
    files = dict([wheel("flashinfer-python", "0.7.2", ["torch"])]) | archive("flashinfer_python", "0.7.2")
    indexes.server.publish("/simple", "flashinfer-python", files)
    assert "torch" in stack(plan("flashinfer"))


def test_an_archives_requirements_are_those_of_the_pinned_release(indexes):
    files = archive("tool", "1.0", ["torch<2.6"]) | archive("tool", "2.0", ["torch>=2.10"])
    indexes.server.publish("/simple", "tool", files)
    assert stack(plan("tool==1.0"))["torch"][0] == "2.5.1"


def test_a_pin_on_triton_is_a_pin_on_torch(indexes):
    indexes.add("pypi", "triton", "3.1.0")
    assert stack(plan("triton==3.1.0"))["torch"][0] == "2.5.1"


def test_a_member_of_a_suite_keeps_its_toolkit(indexes):
    indexes.add("pypi", "cudf-cu12", "26.10.0")
    indexes.add("pypi", "cudf-cu13", "26.10.0")
    indexes.add("pypi", "cuml-cu12", "26.10.0", ["cudf-cu12==26.10.*"])
    assert list(stack(plan("cudf"))) == ["cudf-cu13"]
    assert list(stack(plan("cuml-cu12"))) == ["cudf-cu12"]


def test_a_plan_finds_the_stack_without_what_it_cannot_reach(speech, indexes):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        lines = [f"--extra-index-url http://127.0.0.1:{closed.getsockname()[1]}/simple", "torch", "faster-whisper"]
        lines += ["only-there", f"gone @ {indexes.server.url}/gone-1.0-py3-none-any.whl"]
        Path("requirements.txt").write_text("\n".join(lines))
        found = plan(".")
    assert stack(found)["ctranslate2"] == ("4.6.0", "cu12")
    assert all(text in said(found) for text in ("only-there", "gone", "cannot be reached"))


def test_a_plan_runs_no_build_script(indexes, tmp_path):
    script = f"open({str(tmp_path / 'ran')!r}, 'w')\nfrom setuptools import setup\n"
    Path("setup.py").write_text(script + "setup(name='app', install_requires=sorted(['torch']))")
    with pytest.raises(GpurigError, match="A plan runs no build script"):
        plan(".")
    assert "unknown until `install` reads them" in said(plan(".", "torch"))
    assert not (tmp_path / "ran").exists()


def test_a_table_of_pins_in_a_build_script_is_read(indexes):
    table = "_deps = ['torch==2.6.0', 'absent==1']\ndeps = {line.split('=')[0]: line for line in _deps}\n"
    Path("setup.py").write_text(table + "setup(name='app', install_requires=[deps['torch']])")
    assert stack(plan("."))["torch"][0] == "2.6.0"


def test_a_kept_answer_does_not_outlive_a_change_of_a_local_index(indexes, monkeypatch, tmp_path):
    def publish(version: str, requires: str) -> None:
        filename, content = wheel("tool", version, [requires])
        (tmp_path / "index/tool" / filename).write_bytes(content)
        links = (f'<a href="{each.name}">file</a>' for each in (tmp_path / "index/tool").glob("*.whl"))
        (tmp_path / "index/tool/index.html").write_text("".join(links))

    (tmp_path / "index/tool").mkdir(parents=True)
    monkeypatch.setenv("PIP_INDEX_URL", (tmp_path / "index").as_uri())
    for source in ("PYTORCH", "AMD", "CONDA_FORGE", "GITHUB"):
        monkeypatch.setenv(f"GPURIG_MIRROR_{source}", (tmp_path / "absent").as_uri())
    publish("1.0", "torch<2.6")
    assert [stack(plan("tool"))["torch"][0] for _ in range(2)] == ["2.5.1"] * 2
    assert list((tmp_path / "cache").glob("answers-*/*.json"))
    publish("2.0", "torch<2.7")
    assert stack(plan("tool"))["torch"][0] == "2.6.0"


@pytest.mark.parametrize("framework", ["torch", "torch==2.3.1"])
def test_a_members_pin_that_cannot_run_moves_only_with_consent(indexes, framework):
    for version in ("0.43.1", "0.45.3", "0.48.0"):
        indexes.add("pypi", "bitsandbytes", version)
    indexes.torch("pypi", "2.7.1")
    Path("requirements.txt").write_text(f"{framework}\nbitsandbytes==0.43.1")
    blackwell = machine("RTX 5080", driver="570.133.07", module="open")
    assert "bitsandbytes from 0.43.1 to 0.45.3" in said(plan(".", described=blackwell))
    assert stack(plan(".", described=blackwell, move_pins=True))["bitsandbytes"] == ("0.45.3", "cu128")


def test_a_package_that_cannot_run_can_be_left_out(indexes):
    indexes.add("pypi", "app", "1.0", ["flash-attn"])
    Path("requirements.txt").write_text("torch\nflash_attn\napp")
    found = plan(".", described=machine("Titan V", driver="580.82.07"), no_install_packages=["flash-attn"])
    assert found.route == "wheel" and "flash-attn" not in stack(found)


def test_a_wheels_url_sets_the_python(indexes):
    url = f"{indexes.server.url}/flash_attn-2.6.3+cu123torch2.4cxx11abiFALSE-cp310-cp310-linux_x86_64.whl"
    Path("requirements.txt").write_text(f"torch==2.4.0\n{url}")
    found = plan(".", python=None)
    assert (found.python, stack(found)["flash-attn"][0]) == ("3.10", "2.6.3")


OWN_MEMBER = """
name = "kernels"
source = "this test"
gpu_bound = true
built_against = "torch"
paired_by = "compiling"

[[wheels]]
platforms = "linux-x86_64"
publisher = "maker"
file = "URL/files/kernels-{version}+{variant}torch{torch}-py3-none-any.whl"
versions = "1.0"
variants = "cu12"
torch = "2.13 2.14"
gpus = "sm_6? sm_8?"
source = "this test"
"""


def test_a_members_wheel_comes_from_its_release_page_and_one_that_is_absent_moves_torch(
    indexes, pascal, monkeypatch, tmp_path
):
    (tmp_path / "packages").mkdir()
    (tmp_path / "packages/kernels.toml").write_text(OWN_MEMBER.replace("URL", indexes.server.url))
    monkeypatch.setenv("GPURIG_PACKAGE_PATH", str(tmp_path / "packages"))
    indexes.torch("cu126", "2.13.0")
    filename, content = wheel("kernels", "1.0+cu12torch2.13", ["torch"])
    indexes.server.files[f"/files/{filename}"] = content
    result = gpurig("install", "torch", "kernels", *pascal, "--yes", "--json")
    assert [each["index"] for each in result.json["stack"] if each["name"] == "kernels"] == ["maker"]
    installed = versions(tmp_path / ".venv")
    assert (installed["torch"], installed["kernels"]) == ("2.13.0+cu126", "1.0+cu12torch2.13")
