"""What a launched command does about its devices, its compiled programs and its disk."""

import os
import shutil
from types import SimpleNamespace
from unittest import mock

import jax
import pytest

from fidicl_jax import export_checkpoint, load_checkpoint
from fidicl_jax.cli.main import main
from fidicl_jax.errors import InputError
from fidicl_jax.io import hosts, progress
from fidicl_jax.io.paths import as_path
from fidicl_jax.model import runtime

COMMANDS = [
    "train --gin_file runs/smoke.gin --workdir out",
    "evaluate --output out",
    "bench --shape tiny",
    "study --gin_file studies/smoke.gin --workdir out",
]


@pytest.mark.parametrize("command", [*COMMANDS, "demo"])
def test_a_launched_command_with_no_gpu_stops_at_once(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FIDICL_PLATFORM", "gpu")
    assert main(command.split()) == 1
    assert capsys.readouterr().err.startswith("error: this run asks for a GPU, but JAX finds a CPU")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("file", ["gpu_1", "tpu_v4_8"])
def test_a_hardware_file_insists_on_its_platform(file, capsys):
    assert main([*COMMANDS[0].split(), f"--gin_file=hardware/{file}.gin"]) == 1
    assert f"asks for a {file[:3].upper()}" in capsys.readouterr().err


def test_the_first_line_names_the_devices(tmp_path, capsys):
    assert main(["evaluate", f"--output={tmp_path}", f"--model={tmp_path}/absent"]) == 1
    assert capsys.readouterr().err.startswith("Running on 4 x cpu")


@pytest.mark.parametrize(("tasks", "own"), [("2", [0, 1, 2]), ("6", None)])
def test_a_slurm_nodes_only_task_gets_all_its_gpus(monkeypatch, tasks, own):
    monkeypatch.setattr(jax.distributed, "initialize", initialize := mock.Mock())
    monkeypatch.setenv("SLURM_NTASKS", tasks)
    monkeypatch.setenv("SLURM_STEP_NUM_NODES", "2")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    hosts.join("auto", None, None)
    initialize.assert_called_once_with(local_device_ids=own)


def test_only_work_that_lasts_counts_as_progress(tmp_path, monkeypatch):
    monkeypatch.setenv("FIDICL_PROGRESS", str(mark := tmp_path / "mark"))
    with progress.shown():
        list(progress.track([1], 1, "programs"))
        list(progress.track([], 1, "steps", kept=True))
        assert not mark.exists()
        list(progress.track([1], 1, "steps", kept=True))
    assert mark.exists()


@pytest.mark.parametrize(
    ("backend", "several", "output", "shared", "where"),
    [
        ("gpu", True, "work", True, "output"),
        ("gpu", True, "work", False, None),
        ("gpu", True, None, True, None),
        ("tpu", False, "memory://bucket/work", True, "output"),
        ("gpu", False, "work", True, "own"),
        ("cpu", False, "memory://bucket/work", True, "own"),
    ],
)
def test_compiled_programs_lie_where_every_host_and_restart_finds_them(
    tmp_path, monkeypatch, backend, several, output, shared, where
):
    monkeypatch.chdir(tmp_path)
    seen = SimpleNamespace(
        default_backend=lambda: backend,
        distributed=SimpleNamespace(is_initialized=lambda: several),
    )
    monkeypatch.setattr(runtime, "jax", seen)
    if not shared:
        monkeypatch.setattr(hosts, "largest", lambda _: 1)  # another process misses the mark
    values = runtime._cache_settings(output and as_path(output))
    folders = {"output": f"{output}/compiled", "own": str(runtime.cache_dir() / "compiled")}
    assert values.get("jax_compilation_cache_dir") == folders.get(where)
    assert not any(tmp_path.rglob(".seen-*"))


def test_tensorflow_is_kept_from_buckets_only_while_programs_compile(monkeypatch):
    monkeypatch.delenv("EPATH_USE_TF", raising=False)
    with runtime.compile_cache():
        assert os.environ["EPATH_USE_TF"] == "0"
    assert "EPATH_USE_TF" not in os.environ


def test_an_export_to_a_bucket_gets_past_a_full_disk(checkpoint, monkeypatch):
    if not as_path("/dev/shm").is_dir():
        pytest.skip("this system has no /dev/shm")
    free = {"/dev/shm": 1e12}
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free.get(path, 0)))
    export_checkpoint(checkpoint, "memory://bucket/full-disk")
    free.clear()
    with pytest.raises(InputError, match="GB free; set TMPDIR"):
        export_checkpoint(checkpoint, "memory://bucket/full-disk")
    assert load_checkpoint("memory://bucket/full-disk").fingerprint == checkpoint.fingerprint
