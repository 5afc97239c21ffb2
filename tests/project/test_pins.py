"""Pins to another machine or day: translated, or moved with consent. The installs use the real uv on loopback."""

from datetime import date
from pathlib import Path

import pytest
from click.testing import CliRunner

import gpurig as library
from gpurig.cli.install import install_command
from gpurig.core.environment import Target
from gpurig.core.request import Request
from gpurig.probing.probe import load_machine
from gpurig.project.specs import limit_to_day, with_specs
from gpurig.resolve.author_pins import translate_pins
from tests.support.cli import gpurig, python_says, versions
from tests.support.index import PYTHON, wheel
from tests.support.machines import machine, machine_file, plan_for

BLACKWELL = machine("RTX 5080", driver="570.153.02", module="open")
AMPERE = machine("RTX 3060", driver="570.153.02")
RADEON = machine("RX 6800")
# It hands over a finished wheel, which stands for an editable one.
BACKEND = """
import glob, shutil
def build_editable(wheel_directory, config_settings=None, metadata_directory=None):
    shutil.copy(name := glob.glob("*.whl")[0], wheel_directory)
    return name
"""


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def plan(described: dict, text: str, **options) -> library.Plan:
    Path("requirements.txt").write_text(text)
    return plan_for(Path.cwd(), described, ".", **options)


def chosen(found: library.Plan) -> str:
    return " ".join(f"{package.version}+{package.variant}" for package in found.packages)


def said(found: library.Plan, cause: str) -> str:
    return " ".join(finding.summary for finding in found.findings if finding.cause == cause)


def translate(card: str, text: str, day: date | None = None) -> Request:
    Path("r.txt").write_text(text)
    described = load_machine([machine_file(Path("m.json"), card, driver="570.153.02")], None)
    return translate_pins(with_specs(Request(pip=limit_to_day(day)), (), ["r.txt"]), described, Target(path="env"))


@pytest.mark.parametrize(
    ("described", "pin", "options", "build", "is_translated"),
    [
        (AMPERE, "==2.7.1+cu118", {}, "2.7.1+cu118", False),
        (BLACKWELL, "==2.7.1+cu118", {}, "2.7.1+cu128", True),
        (RADEON, "==2.7.1+cu118", {}, "2.7.1+rocm6.3", True),
        (AMPERE, "==2.7.1+cpu", {}, "2.7.1+cu128", True),
        (AMPERE, "==2.7.1+cpu", {"device": "cpu"}, "2.7.1+cpu", False),
        (
            BLACKWELL,
            " @ https://download.pytorch.org/whl/cu118/torch-2.7.1%2Bcu118-cp310-cp310-win_amd64.whl",
            {},
            "2.7.1+cu128",
            True,
        ),
    ],
)
def test_a_label_stays_only_where_it_suits(described, pin, options, build, is_translated):
    found = plan(described, f"torch{pin}", **options)
    assert (chosen(found), bool(said(found, "pin-translated"))) == (build, is_translated)


def test_a_typed_label_is_never_translated():
    assert plan_for(Path.cwd(), BLACKWELL, "torch==2.7.1+cu118").route == "none"


FREEZE = "nvidia-cudnn-cu12==9.1.0.70\nnvidia-ml-py==12.0\ncuda-python==12.4.0\ntriton==3.2.0\npywin32==306\n"


@pytest.mark.parametrize(
    ("card", "text", "left"),
    [
        ("RX 6800", FREEZE + "torch", "nvidia-ml-py==12.0 torch"),
        ("T4", FREEZE + "torch", "nvidia-ml-py==12.0 cuda-python torch"),
        ("T4", "nvidia-cudnn-cu12==9.1.0.70\ntriton>=3", "nvidia-cudnn-cu12==9.1.0.70 triton>=3"),
    ],
)
def test_a_freeze_loses_its_authors_libraries(card, text, left):
    assert " ".join(translate(card, text).specs) == left


def test_wheels_and_pages_for_another_build_are_dropped():
    page = "https://data.pyg.org/whl/torch-2.6.0+cu124.html"
    text = f"-f {page}\ntorch==2.6.0+cu124\ntorch-scatter==2.1.2+pt26cu124"
    kept, translated = translate("T4", text), translate("RX 6800", text)
    assert (kept.specs[1], kept.find_links) == ("torch-scatter==2.1.2+pt26cu124", (page,))
    assert (translated.specs[1], translated.find_links) == ("torch-scatter==2.1.2", ())


def test_a_release_that_cannot_run_moves_only_with_consent():
    text = "torch==2.0.1\ntorchaudio==2.0.2"
    refused, moved = plan(BLACKWELL, text), plan(BLACKWELL, text, move_pins=True)
    moves = "torch from 2.0.1 to 2.7.1 and torchaudio from 2.0.2 to 2.7.1"
    assert (refused.route, moves in said(refused, "pin-cannot-run")) == ("none", True)
    assert (chosen(moved), moves in said(moved, "pin-moved")) == ("2.7.1+cu128 2.7.1+cu128", True)
    assert Path("requirements.txt").read_text() == text


def test_the_projects_python_is_a_pin_too():
    Path(".python-version").write_text("3.8.10\n")
    assert "would move Python to 3.9" in said(plan(BLACKWELL, "torch"), "pin-cannot-run")
    assert plan(BLACKWELL, "torch", move_pins=True).python == "3.9"


@pytest.mark.parametrize(
    ("described", "build", "python", "day"),
    [(AMPERE, "1.13.1+cu117", "3.10", "2023-01-31"), (BLACKWELL, "2.7.0+cu128", "3.12", "2025-04-23")],
)
def test_as_of_goes_back_as_far_as_the_machine_allows(described, build, python, day):
    found = plan(described, "torch", as_of="2023-01-31")
    assert (chosen(found), found.python) == (build, python)
    assert f"as they were on {day}" in said(found, "pin-translated")


@pytest.fixture
def blackwell(indexes, tmp_path) -> list:
    """A project whose torch is too old, and whose pin of sympy the next torch refuses."""
    for where in ("cu128", "pypi"):
        indexes.torch(where, "2.7.1", requires=["sympy>=1.13"])
    for name, version in (("sympy", "1.12"), ("sympy", "1.13"), ("six", "1.0"), ("six", "2.0")):
        indexes.add("pypi", name, version)
    Path("requirements.txt").write_text("torch==2.1.2+cu121\nsympy==1.12\nsix==1.0\nnvidia-nccl-cu12==2.18.1")
    described = machine_file(tmp_path / "m.json", "RTX 5080", driver="570.153.02", module="open")
    return ["--machine", str(described), "--python", PYTHON, "--route", "wheel"]


def test_yes_is_no_consent_to_other_releases(blackwell):
    assert "sympy from 1.12 to 1.13" in gpurig("install", *blackwell, "--yes", code=3).said
    assert not Path(".venv").exists()


def test_a_person_is_asked(blackwell, monkeypatch):
    monkeypatch.setattr("click.testing._NamedTextIOWrapper.isatty", lambda self: self.name == "<stdin>", raising=False)
    assert "Move these pins?" in CliRunner().invoke(install_command, blackwell, input="\n").output
    assert not Path(".venv").exists()
    CliRunner().invoke(install_command, blackwell, input="y\ny\n", catch_exceptions=False)
    assert versions(Path(".venv")).items() >= {"torch": "2.7.1+cu128", "sympy": "1.13", "six": "1.0"}.items()


def test_a_project_is_installed_with_its_own_settings(indexes, pascal):
    indexes.add("pypi", "private", "9.0")
    indexes.add("own", "private", "1.0", ["six<2"])
    indexes.add("pypi", "six", "2.0")
    name, content = wheel("app", "1.0", ["torch==2.14.1+cu130"])
    Path(name).write_bytes(content)
    Path("backend.py").write_text(BACKEND)
    Path("pyproject.toml").write_text(f"""
        [project]
        name = "app"
        version = "1.0"
        dependencies = ["torch==2.14.1+cu130", "private"]
        [build-system]
        requires = []
        build-backend = "backend"
        backend-path = ["."]
        [tool.uv]
        required-version = "==0.5.0"
        override-dependencies = ["six>=2"]
        sources.private.index = "own"
        index = [
          {{ name = "own", url = "{indexes.pytorch}/own", explicit = true }},
          {{ name = "gpu", url = "https://download.pytorch.org/whl/cu130" }},
        ]
    """)
    assert gpurig("install", *pascal, "--yes", "--json").json["changed"]
    assert versions(Path(".venv")).items() >= {"torch": "2.14.1+cu126", "private": "1.0", "six": "2.0"}.items()
    assert python_says(Path(".venv").absolute(), "import app; print(app.__version__)") == "1.0"
    assert not gpurig("install", *pascal, "--yes", "--json").json["changed"]
