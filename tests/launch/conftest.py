import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from functools import cache
from pathlib import Path

import pytest

from fidicl_jax.cli.main import main
from fidicl_jax.launch import job, launches
from tests.launch import standins

ROOT = Path(__file__).parents[2]
STOOD_IN = ("gcloud", "sbatch", "srun", "squeue", "scancel", "scontrol", "fidicl")


@cache
def other_programs(folder):
    """A folder of links to all on the PATH but the real tools.

    A watcher can outlive a killed test and its stand-ins, and must then find no real gcloud.
    """
    folder.mkdir()
    programs = {
        path.name: path.absolute()
        for entry in reversed(os.get_exec_path())
        for path in Path(entry).glob("*")
    }
    for name in programs.keys() - {*STOOD_IN}:
        (folder / name).symlink_to(programs[name])
    return folder


class World:
    """A cloud project, a cluster and a GPU host, all in one folder."""

    def __init__(self, folder, capsys):
        self.folder, self._capsys = folder, capsys

    def tool(self, name, script):
        path = self.folder / "bin" / name
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)

    def write(self, name, text=""):
        standins.put(self.folder / name, text)

    def read(self, name):
        return (self.folder / name).read_text() if (self.folder / name).exists() else ""

    def launch(self, flags, *command, status=0):
        """What `fidicl launch` prints."""
        code = main(["launch", *flags.split(), *(["--", *command] if command else [])])
        printed = self._capsys.readouterr()
        assert code == status, printed.err
        return printed.err if status else printed.out

    def calls(self, process=0):
        return [json.loads(line) for line in self.read(f"calls-{process}").splitlines()]

    def pods(self):
        return sorted(self.folder.glob("pods/*"))

    def until(self, condition, seconds=30):
        deadline = time.monotonic() + seconds
        while not condition():
            logs = self.folder.glob("state*/**/*log")
            assert time.monotonic() < deadline, "\n".join(log.read_text() for log in logs)
            time.sleep(0.02)

    def ending(self, kind, name="a", seconds=30):
        """The status, once the launch has ended."""
        launch = launches.Launch(kind, name)
        self.until(lambda: not launch.running() and not any(self.folder.glob("jobs/*")), seconds)
        return self.launch(f"{kind} status {name}").strip().removeprefix(f"{name}: ")


@pytest.fixture
def world(tmp_path, monkeypatch, capsys):
    world = World(tmp_path, capsys)
    (tmp_path / "bin").mkdir()
    for name in STOOD_IN:
        words = [sys.executable, "-IS", standins.__file__, name]
        world.tool(name, f'exec {shlex.join(words)} "$@"')
    world.tool("python3", f'exec {shlex.quote(sys.executable)} -IS "$@"')
    world.tool("nvidia-smi", 'cat "$WORLD/gpus"')
    world.tool(
        "uv",
        'echo "$@" >>"$WORLD/installs"; mkdir -p ~/fidicl/env/bin; '
        'ln -sf "$WORLD/bin/fidicl" ~/fidicl/env/bin',
    )
    world.write("gpus", "0, GPU-a, 3\n1, GPU-b, 40000\n2, GPU-c, 0\n3, GPU-d, [N/A]\n")
    world.write("answers.json", json.dumps({"storage ls gs://b": ""}))
    world.write("plan", "0")
    others = other_programs(tmp_path.parent / "programs")
    shared = {"WORLD": str(tmp_path), "PATH": f"{tmp_path / 'bin'}:{others}"}
    world.write("image.json", json.dumps(shared))
    for name, value in (shared | {"XDG_STATE_HOME": str(tmp_path / "state 100%")}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("fidicl_jax.cli.launch.check_settings", lambda _: [])  # takes seconds
    monkeypatch.setattr(launches, "FIDICL", (str(tmp_path / "bin/fidicl"),))

    clone = tmp_path / "clone"
    shutil.copytree(ROOT / "launch", clone / "launch")
    (clone / "constraints.txt").touch()
    (clone / ".gitignore").write_text("*.secret\n")
    subprocess.run(["git", "init", "--quiet", clone], check=True)
    monkeypatch.chdir(clone)
    yield world

    for launch in (*launches.every("tpu"), *launches.every("gpu")):
        job.stop(launch.folder)
    for pod in world.pods():
        standins.wipe(pod)
    for queued in tmp_path.glob("jobs/*"):
        standins.scancel(queued.name)
