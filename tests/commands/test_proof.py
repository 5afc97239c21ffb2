"""An install that would change nothing repeats the last verification's result, until anything at all differs."""

from pathlib import Path

import pytest

from tests.support.cli import gpurig
from tests.support.index import FRAMEWORK, PYTHON


@pytest.fixture
def install(indexes):
    code = FRAMEWORK.format(version="2.16.0+cpu", fate="").replace("if ", "FATE = os.environ.get('FATE')\nif ", 1)
    indexes.add("cpu", "torch", "2.16.0+cpu", files={"torch/__init__.py": code, "torch/include/c10.h": ""})
    indexes.add("pypi", "extra", "1.0")

    def run(*specs, **options):
        return gpurig(
            "install", "torch==2.16.0", *specs, "--device", "cpu", "--python", PYTHON, "-y", "--json", **options
        )

    return run


def is_recalled(ran):
    return any("that run's results" in finding["summary"] for finding in ran.json["findings"])


def test_the_same_install_asks_no_index_and_computes_nothing(install, indexes):
    first = install()
    assert not is_recalled(first)
    asked = len(indexes.server.seen)
    again = install()
    assert is_recalled(again)
    assert (again.json["results"], again.json["changed"]) == (first.json["results"], False)
    assert len(indexes.server.seen) == asked

    assert not is_recalled(install(LD_LIBRARY_PATH="/opt/other"))
    assert install("extra").json["changed"]
    assert is_recalled(install("extra"))


def test_an_edited_environment_is_verified_again(install):
    install()
    module = next(Path(".venv").glob("lib/*/site-packages/torch/__init__.py"))
    module.unlink()  # it is a link into uv's cache
    module.write_text("raise ImportError('edited')")
    assert install(code=1).causes


def test_a_header_that_is_replaced_or_gone_voids_the_result(install):
    install()
    header = next(Path(".venv").glob("lib/*/site-packages/torch/include/c10.h"))
    header.with_suffix(".new").touch()
    header.with_suffix(".new").replace(header)
    assert not is_recalled(install())
    assert is_recalled(install())
    header.unlink()
    assert not is_recalled(install())


def test_a_failed_verification_voids_the_result(install):
    install()
    assert is_recalled(install())
    gpurig("verify", code=1, FATE="SIGILL")
    assert not is_recalled(install())
