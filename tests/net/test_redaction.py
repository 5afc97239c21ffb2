"""Secrets leave the text, and all else stays as it is."""

import json
import shlex

import pytest

from gpurig.model.sources import redact
from tests.support.cli import gpurig
from tests.support.machines import machine_file


@pytest.mark.parametrize(
    "text",
    [
        "https://conda.example/t/SECRET/conda-forge",
        "'http://localhost:8080/api/repo/t/SECRET/main'",
        "conda.example:8443/api/t/SECRET/main",
        "Max retries exceeded with url: /api/t/SECRET/main",
        "GET /t/SECRET/main",
        "/home/t/file?token=SECRET",
        "https://mirror.example/a.whl?v=1&Signature=SECRET&w=2",
        "https://bucket.example/a.whl?X-Amz-Credential=SECRET&X-Amz-Security-Token=SECRET&X-Amz-Signature=SECRET",
        "https://mirror.example/a.whl?token=SECRET#sha256=abc",
        "https://mirror.example/packages/t/SECRET/main",
    ],
)
def test_a_token_is_masked(text):
    assert redact(text) == text.replace("SECRET", "****")


@pytest.mark.parametrize(
    "text",
    [
        "/home/t/project/.venv",
        "file:///srv/T/wheels/torch.whl",
        '"path": "/data/v1.2/t/wheels"',
        "'/my files/t/env' work/t/env ../t/env",
        "https://mirror.example/simple /home/t/env",
        "https://mirror.example/packages/source/t/torch-scatter/torch_scatter-2.1.2.tar.gz",
        "Failed to fetch http://mirror.example/debian/pool/main/t/tzdata/tzdata_2025b_all.deb",
        "https://mirror.example/9/BaseOS/x86_64/os/Packages/t/tar-1.34-7.el9.x86_64.rpm",
    ],
)
def test_a_folder_named_t_is_no_token(text):
    assert redact(text) == text


@pytest.mark.parametrize("start", ["https://mirror.example/t/", "https://mirror.example/a.whl?token="])
def test_the_quotes_around_an_address_survive(start):
    assert shlex.split(redact(f"curl '{start}SECRET' -o a")) == ["curl", f"{start}****", "-o", "a"]
    document = json.dumps([f"{start}SEC'R\"ET", f'at "{start}SECRET"'], indent=2)
    assert json.loads(redact(document)) == [f"{start}****", f'at "{start}****"']


def test_sshs_user_stays_unless_it_has_a_password():
    assert redact("git+ssh://git@host.example/a.git@v1") == "git+ssh://git@host.example/a.git@v1"
    assert redact("git+ssh://git:SECRET@host.example/a.git@v1") == "git+ssh://host.example/a.git@v1"
    assert redact("https://SECRET@host.example/a.git") == "https://host.example/a.git"


def test_a_plan_keeps_the_path_of_its_environment(tmp_path):
    environment, machine = tmp_path / "t/env", machine_file(tmp_path / "m.json")
    plan = gpurig("plan", "torch", "--env", environment, "--machine", machine, "--offline", "--json").json
    assert plan["environment"] == str(environment)
