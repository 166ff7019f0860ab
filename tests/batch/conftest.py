import pytest

from tests.batch.scenes import POLICY, keys


@pytest.fixture(autouse=True)
def without_figures(request, monkeypatch):
    """Drawing takes most of a small shootout's time. Tests that look at figures ask for `figures`."""
    if "figures" not in request.fixturenames:
        for charts in ("overviews", "panels"):
            monkeypatch.setattr(f"mrc.report.shootout_html.{charts}", lambda _: [])


@pytest.fixture
def figures(tmp_path):
    return tmp_path / "figures"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def logs(tmp_path):
    paths = [tmp_path / "a.csv", tmp_path / "b.csv"]
    for seed, path in enumerate(paths):
        keys(seed).write_csv(path)
    return paths


@pytest.fixture
def mine(tmp_path):
    path = tmp_path / "mine.py"
    path.write_text(POLICY)
    return path


@pytest.fixture
def gate(tmp_path, monkeypatch):
    """While this file exists, the user's policy waits at its stop, and writes its process id to `pid` beside it."""
    path = tmp_path / "gate"
    path.touch()
    monkeypatch.setenv("MRC_TEST_GATE", str(path))
    yield path
    path.unlink(missing_ok=True)
