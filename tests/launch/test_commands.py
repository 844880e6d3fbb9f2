"""What holds for every launcher."""

import subprocess
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fidicl_jax.launch import launches

RUNS = {
    "tpu": "tpu run a --project p --zone z --accelerator v4-8",
    "gpu": "gpu run a",
    "slurm": "slurm run a",
}
WORDS = st.lists(st.text("a '\"\\$`!;&|<>(){}*?~#%,=\n\té", max_size=8), max_size=4)


def read_by_bash(line):
    done = subprocess.run(["bash", "-c", f"printf '%s\\0' {line}"], capture_output=True, text=True)
    return done.stdout.split("\0")[:-1]


@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(words=WORDS)
def test_dry_runs_quote_any_words_and_change_nothing(world, words):
    command = ["demo", *words, "end"]
    for kind, run in RUNS.items():
        script = world.launch(f"{run} --dry-run", *command)
        if kind == "tpu":  # a second shell reads it, on the worker
            line = next(one for one in script.split("\ngcloud ") if "job.py start" in one)
            remote = next(word for word in read_by_bash(line.split("\n# Every")[0]) if "&&" in word)
            script = remote.partition("&&")[2]
        assert read_by_bash(script)[-len(command) :] == command
    assert not any(world.folder.glob("state*")) and not world.pods() and not world.calls()


@pytest.mark.parametrize("run", RUNS.values())
def test_a_token_is_never_shown(world, monkeypatch, run):
    monkeypatch.setenv("HF_TOKEN", "hf_private")
    assert "hf_private" not in world.launch(f"{run} --dry-run", "demo")
    assert "hf_private" not in world.launch(run, "demo", "--model=hf_private", status=1)


@pytest.mark.parametrize(
    ("kind", "tool"), [("tpu", "gcloud"), ("gpu", "nvidia-smi"), ("slurm", "scontrol")]
)
def test_a_missing_tool_is_named_before_anything_is_created(world, monkeypatch, kind, tool):
    (world.folder / "bin" / tool).unlink()
    monkeypatch.setenv("PATH", str(world.folder / "bin"))
    assert f"{tool} is not on the PATH" in world.launch(RUNS[kind], "demo", status=1)
    assert not launches.every(kind)


def test_unknown_names(world):
    assert "cannot name a launch" in world.launch("gpu run ../a", "demo", status=1)
    assert "no tpu launch was started" in world.launch("tpu delete a", status=1)


def test_launchers_do_not_import_jax():
    code = "import sys, fidicl_jax.cli.launch; sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
