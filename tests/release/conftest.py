import pytest

from tests.release import surface


@pytest.fixture
def release():
    """The folder of the release under test. Tests that hold for every release are parametrized over it."""
    return surface.HERE / "0.1.0"


@pytest.fixture
def files(release, tmp_path, monkeypatch):
    """Work in a copy of the release's files."""
    monkeypatch.chdir(surface.copy_files(release, tmp_path))
