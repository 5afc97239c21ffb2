"""--fix with the real apt, in a Debian root of the test's own."""

import pytest

from tests.system.conftest import base, key, mirror, published, system  # noqa: F401 - fixtures

pytestmark = [pytest.mark.slow, pytest.mark.system, pytest.mark.network]


def test_a_missing_driver_is_installed_and_undone(system) -> None:  # noqa: F811
    root = system("zorin")
    before, options = root.packages(), root.machine("10de:2484", "nouveau")
    assert root.gpurig("doctor", *options, exits=1)["fixable"]
    assert root.packages() == before

    # The machine file still says nouveau, as a real machine would until its reboot.
    assert root.gpurig("doctor", "--fix", *options, exits=1)["journals"]
    assert any(name.startswith("nvidia-") for name in root.packages().keys() - before.keys())
    root.gpurig("undo", "--yes")
    assert root.packages() == before
