import json
import shutil
from pathlib import Path

import pytest

from fidicl_jax.cli.main import main
from fidicl_jax.fusion.methods import METHODS

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/expected"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request, tmp_path, monkeypatch):
    """Works in a copy of a release's folder, and gives the values that the release found."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "moved"))
    yield {path.stem: json.loads(path.read_text()) for path in Path("expected").iterdir()}
    METHODS.pop("released-own", None)


@pytest.fixture
def fidicl(monkeypatch, capsys):
    """Runs a command with the store as it stands, and gives what it printed."""
    monkeypatch.setattr("fidicl_jax.config.data.has_extra", lambda: False)

    def run(words):
        capsys.readouterr()
        status = main(words.split())
        printed = capsys.readouterr()
        assert status == 0, printed.err
        return printed

    return run
