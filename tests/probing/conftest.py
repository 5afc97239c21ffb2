from pathlib import Path

import pytest

from tests.support.fake_root import FakeRoot


@pytest.fixture
def image(tmp_path: Path) -> FakeRoot:
    return FakeRoot(tmp_path / "root").ubuntu()


@pytest.fixture
def host(image: FakeRoot) -> FakeRoot:
    return image.running()
