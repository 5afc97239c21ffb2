"""Root steps outside gpurig's own runner: in an exported script, and from a bundle."""

import shutil

import pytest

from tests.system import vendors

pytestmark = [pytest.mark.system, pytest.mark.network]


def test_the_script_installs_the_same_driver_and_then_changes_nothing(system):
    by_gpurig, by_script = system("debian"), system("debian")
    by_gpurig.gpurig("install", "driver", *by_gpurig.machine("10de:2c02", "nouveau"))
    script = by_script.gpurig("plan", "driver", "--export", "sh", *by_script.machine("10de:2c02", "nouveau")[:-1])[
        "export"
    ]
    by_script.write("/setup.sh", script)
    run = 'status=0; sh /setup.sh || status=$?; echo "exit $status"'
    said = by_script.sh(run)
    assert said.splitlines()[-1] in ("exit 0", "exit 10"), said
    assert "nvidia-open" in by_script.packages()
    assert by_script.packages() == by_gpurig.packages()
    configuration = [
        {name: state for name, state in root.files().items() if name.startswith("etc/")}
        for root in (by_script, by_gpurig)
    ]
    assert configuration[0].keys() == configuration[1].keys()
    before = by_script.snapshot()
    assert "changed" not in by_script.sh(run).split()
    assert by_script.snapshot() == before


@pytest.mark.slow
@pytest.mark.parametrize("name", ["debian", "rocky"])
def test_a_bundle_brings_its_driver_where_there_is_no_network(system, published, mirror, key, tmp_path, name):
    root, bundle = system(name), tmp_path / "bundle.tar"
    if name == "rocky":
        root.write("/key.asc", key.armoured.decode())
        root.sh("rpm --import /key.asc")
    target = root.machine("10de:2c02", "nouveau")
    with vendors.serving(published) as brief:
        root.sh(f"grep -rlF {mirror} /etc | xargs sed -i 's|{mirror}|{brief}|'")
        root.mirrors = {"nvidia": f"{brief}/nvidia"}
        root.gpurig("bundle", "jax", "--out", str(bundle), *target)
    offline = (
        "-c",
        "import os, sys; os.execvp('unshare', ['unshare', '--net', sys.executable, '-m', 'gpurig', *sys.argv[1:]])",
    )
    cache = tmp_path / "cache"
    result = root.gpurig(
        "install",
        "--bundle",
        str(bundle),
        *target,
        launcher=offline,
        GPURIG_CACHE_DIR=str(cache),
        UV_CACHE_DIR=str(cache / "uv"),
    )
    assert "nvidia-open" in root.packages()
    assert result["results"][0]["framework"] == "jax"
    bundle.unlink()
    shutil.rmtree(cache)
