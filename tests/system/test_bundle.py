"""System packages gathered from repositories, and installed with those out of reach."""

import pytest

import gpurig
from gpurig.jobs.bundle.system import gather
from gpurig.jobs.dialogue import Dialogue
from gpurig.jobs.system import SystemPlanner, apply_plan
from gpurig.model.errors import GpurigError
from gpurig.model.request import Request
from gpurig.model.sources import Sources
from tests.system import vendors

pytestmark = [pytest.mark.system, pytest.mark.network]


@pytest.mark.parametrize(
    ("name", "card", "driver", "part", "package"),
    [("debian", "10de:2c02", "nouveau", "cuda", "nvidia-open"), ("zorin", "1002:744c", None, "rocm==6.4", "rocm")],
)
def test_a_bundle_installs_offline_and_its_signatures_still_count(
    system, published, mirror, tmp_path, name, card, driver, part, package
):
    root, folder = system(name), tmp_path / "system files"
    machine = gpurig.probe(machine=root.machine(card, driver)[3], root=root.path)
    plan = SystemPlanner(Request(system=(part,)), machine, foreign=True).plan()
    with vendors.serving(published) as brief:
        root.sh(f"find /etc/apt -name '*sources*' -type f -exec sed -i 's|{mirror}|{brief}|' {{}} +")
        before = root.snapshot()
        gather(plan, folder, Sources(mirrors={"amd": f"{brief}/amd", "nvidia": f"{brief}/nvidia"}), root.path, print)
    assert root.snapshot() == before

    def install():
        offline = Sources(mirrors={"amd": f"{brief}/amd", "nvidia": f"{brief}/nvidia"}, offline=True)
        apply_plan(plan, machine, Dialogue(), "", root=root.path, foreign=True, sources=offline, system_files=folder)

    deb = next(folder.rglob(f"{package}_*.deb"))
    genuine = deb.read_bytes()
    deb.write_bytes(genuine[:-1] + bytes([genuine[-1] ^ 1]))
    with pytest.raises(GpurigError, match="altered"):
        install()
    deb.write_bytes(genuine)
    install()
    assert package in root.packages()
    assert "installed" in root.sh("dkms status")
