"""The command as a process, and as a function that another program calls."""

import logging
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

from fidicl_jax import Stopped, __main__
from fidicl_jax.cli import launch
from fidicl_jax.cli.main import main

ROOT = Path(__file__).parents[2]
STATUS = ["launch", "gpu", "status"]


@pytest.mark.parametrize("threaded", [False, True])
def test_main_leaves_the_process_as_it_was(threaded, capsys, caplog):
    def state():
        log = logging.getLogger("fidicl_jax")
        return log.level, [*log.handlers], log.propagate, signal.getsignal(signal.SIGTERM)

    caplog.set_level(logging.ERROR, "fidicl_jax")
    before, words = state(), [*STATUS, "no/name"]
    assert (ThreadPoolExecutor().submit(main, words).result() if threaded else main(words)) == 1
    assert "cannot name a launch" in capsys.readouterr().err
    assert state() == before


def test_stopped_work_gives_its_message_and_the_signals_status(monkeypatch, capsys):
    monkeypatch.setattr(launch, "run", mock.Mock(side_effect=Stopped("Saved.", signal.SIGTERM)))
    with pytest.raises(SystemExit, match="143"):
        main(STATUS)
    assert capsys.readouterr().err == "Saved.\n"


@pytest.mark.skipif(sys.platform != "linux", reason="only glibc has the setting")
@pytest.mark.parametrize(
    ("words", "platform", "restarts"),
    [
        *((words, "", True) for words in ("predict", "train --workdir w", "evaluate")),
        *((words, "", False) for words in ("", "--help", "--version", "report", "launch", "tasks")),
        *((words, "", False) for words in ("study", "predict -h", "train --dry-run")),
        ("train", "gpu", False),
    ],
)
def test_python_restarts_only_to_compute_on_a_cpu(monkeypatch, words, platform, restarts):
    monkeypatch.delenv("GLIBC_TUNABLES", raising=False)
    monkeypatch.setenv("FIDICL_PLATFORM", platform)
    monkeypatch.setattr(sys, "argv", ["fidicl", *words.split()])
    monkeypatch.setattr(os, "execve", execve := mock.Mock())
    monkeypatch.setattr("fidicl_jax.cli.main.main", lambda: 0)
    __main__.start()
    assert execve.called == restarts


def test_a_clone_without_links_has_its_launchers_tasks_and_gin_files(tmp_path):
    shutil.copytree(ROOT / "fidicl_jax", tmp_path / "fidicl_jax", symlinks=True)
    for name in ("gin", "launch", "tasks"):
        shutil.copytree(ROOT / name, tmp_path / name)
        (tmp_path / "fidicl_jax" / name).unlink()
        (tmp_path / "fidicl_jax" / name).write_text(f"../{name}")
    code = """
from importlib.util import find_spec
from fidicl_jax.config.gin_files import PACKAGED
files = [find_spec(f"fidicl_jax.{name}").origin for name in ("launch", "tasks")]
print(PACKAGED, *files, sep="\\n")
"""
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    names = "gin", "launch/__init__.py", "tasks/__init__.py"
    assert printed.splitlines() == [str(tmp_path / name) for name in names]
