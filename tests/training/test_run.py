"""`fidicl train` as a whole: resuming, stopping, several processes, and refusals."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import torch
from tensorboardX.proto.event_pb2 import Event
from transformers import AutoModelForSeq2SeqLM

import fidicl_jax as fi
from fidicl_jax import InputError, load_checkpoint
from fidicl_jax.cli.main import main
from fidicl_jax.data.examples import Example
from fidicl_jax.io import hosts, lock
from fidicl_jax.io.paths import as_path
from fidicl_jax.training import job
from fidicl_jax.training.params import params_of
from tests import stores

GIN = """
include "models/tiny.gin"
T5Config.d_model = 8
T5Config.encoder_layers = 1
T5Config.decoder_layers = 1
Episodes.mixtures = {"both": 1, "uneven": 2}
Episodes.count = 3
Episodes.shots = 2
Episodes.queries = 2
Episodes.max_target = 2
Optimizer.learning_rate = 1e-2
Batching.row_sizes = 1
Batching.node_sizes = 1
Training.steps = 8
Training.dtype = "float32"
Training.log_every = 1
Training.save_every = 2
Validation.every = 4
Validation.tasks = ["few"]
Validation.shots = 2
"""
# Runs commands, and sends itself a signal when it is about to rename a file to a given name.
CHILD = """
import json, os, sys
plan = json.loads(sys.argv[1])
def watch(event, args):
    if event == "os.rename" and plan["at"] and str(args[1]).endswith(plan["at"]):
        plan["nth"] -= 1
        if plan["nth"] == 0:
            os.kill(os.getpid(), plan["signal"])
sys.addaudithook(watch)
for name in ("seqio", "tensorflow", "datasets", "tasksource"):
    sys.modules[name] = None
import resource
from fidicl_jax.cli import main
from fidicl_jax.config import data
data.has_extra = lambda: False
resource.setrlimit(resource.RLIMIT_FSIZE, (plan["bytes"], plan["bytes"]))
for command in plan["commands"]:
    if status := main.main(command):
        sys.exit(status)
"""


def child(*commands, at=None, nth=1, sending=signal.SIGKILL, most_bytes=-1, **options):
    plan = {"commands": commands, "at": at, "nth": nth, "signal": sending, "bytes": most_bytes}
    return subprocess.Popen([sys.executable, "-c", CHILD, json.dumps(plan)], **options)


def statuses(*children):
    try:
        return [one.wait(200) for one in children]
    finally:
        for one in children:
            one.kill()


def lines(folder, name="metrics.jsonl"):
    return [json.loads(line) for line in (folder / name).read_text().splitlines()]


def losses(folder):
    assert [line["step"] for line in lines(folder)] == list(range(1, 9))
    return [line["loss"] for line in lines(folder)]


def task_losses(folder):
    return {(x["step"], task): loss for x in lines(folder) for task, loss in x["tasks"].items()}


def saved_steps(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def command(tmp_path_factory, checkpoint):
    root = tmp_path_factory.mktemp("training")
    store = stores.small_store(root / "store", checkpoint.tokenizer)
    uneven = [Example(np.arange(n, n + (2, 250)[n % 2]) + 9, (n + 9,), row=n) for n in range(30)]
    stores.add_task(store, "uneven", {"train": uneven})
    (root / "run.gin").write_text(GIN)
    flags = ["--gin_file", str(root / "run.gin"), "--store", str(store.root)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fidicl_jax.config.data.has_extra", lambda: False)
        yield lambda folder, *more: ["train", *flags, "--workdir", str(folder), *more]


@pytest.fixture(scope="module")
def unbroken(command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    assert main(command(folder, "--gin.Training.profile=[2,3]")) == 0
    return folder


def test_a_run_leaves_its_records_and_exports_its_best_step(unbroken):
    assert losses(unbroken)[-1] < losses(unbroken)[0]
    scores = {line["step"]: line["accuracy"] for line in lines(unbroken, "validation.jsonl")}
    best = 8 if scores[8] > scores[4] else 4
    assert json.loads((unbroken / "training.json").read_text())["exported"]["step"] == best
    assert saved_steps(unbroken) == sorted({"6", "8", str(best)})
    assert list(unbroken.glob("tensorboard/plugins/profile/*/*.xplane.pb"))

    (events,) = unbroken.glob("tensorboard/events.out.tfevents.*")
    data, logged = events.read_bytes(), {}
    while data:
        size = int.from_bytes(data[:8], "little")
        event = Event.FromString(data[12 : 12 + size])
        logged |= {(event.step, one.tag): one.simple_value for one in event.summary.value}
        data = data[16 + size :]
    assert [logged[step, "train/loss"] for step in range(1, 9)] == pytest.approx(losses(unbroken))
    assert logged[8, "validation/few"] == pytest.approx(scores[8])
    assert {task for _, task in task_losses(unbroken)} == {"few", "many", "uneven"}
    for (step, task), loss in task_losses(unbroken).items():
        assert logged[step, f"task_loss/{task}"] == pytest.approx(loss)

    ours = load_checkpoint(unbroken / "export")
    assert (ours.record.fusion, ours.record.layout) == ("fid", "paper")
    theirs = AutoModelForSeq2SeqLM.from_pretrained(unbroken / "export", dtype=torch.float32)
    np.testing.assert_array_equal(theirs.lm_head.weight.detach().T, params_of(ours.model)["head"])


def test_python_trains_in_a_thread_as_the_command_does(command, unbroken, tmp_path, capfd):
    def process_state():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        return dict(os.environ), dict(jax.config.values), handlers, sys.unraisablehook

    flags, seen, before = command(""), [], process_state()
    config = fi.load_config(flags[2], {"Data.store": flags[4]})
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(fi.train, config, tmp_path, on_step=seen.append).result()
    assert seen == run.metrics and [line["loss"] for line in seen] == losses(unbroken)
    assert run.validation == lines(unbroken, "validation.jsonl")
    assert (
        load_checkpoint(run.export).fingerprint == load_checkpoint(unbroken / "export").fingerprint
    )
    assert process_state() == before
    assert capfd.readouterr() == ("", "")


def test_any_kept_step_is_exported(unbroken, tmp_path, capsys):
    run = fi.load_run(shutil.copytree(unbroken, tmp_path / "run"))
    best = json.loads((unbroken / "training.json").read_text())["exported"]["step"]
    assert files_of(run.at(best)) == {
        run.workdir / "exports" / str(best) / path.name: content
        for path, content in files_of(run.export).items()
    }
    # As a live run leaves it: nothing exported, and a save under way.
    shutil.rmtree(run.export)
    (begun := run.workdir / "checkpoints/10.orbax-checkpoint-tmp").mkdir()
    export = ["export", "--workdir", str(run.workdir), "--output", str(tmp_path / "six"), "--step"]
    assert main([*export, "6"]) == 0 and begun.exists()
    saved = ocp.StandardCheckpointer().restore(unbroken / "checkpoints/6/params")
    np.testing.assert_array_equal(
        params_of(load_checkpoint(tmp_path / "six").model)["head"], saved["head"]
    )
    assert main([*export, "7"]) == 1
    assert re.search("kept steps are .*6, 8", capsys.readouterr().err)
    with pytest.raises(InputError, match="not a work folder"):
        fi.load_run(tmp_path)


def test_the_export_scores_what_validation_did_on_any_mesh(command, unbroken, tmp_path):
    store = command("")[3:5]
    flags = f"--model {unbroken / 'export'} --tasks few --shots 2 --seeds 0 --dtype float32".split()
    assert main(["evaluate", *flags, *store, "--tensor", "4", "--output", str(tmp_path)]) == 0
    accuracy = float((tmp_path / "results.csv").read_text().split(",")[-1])
    assert (
        accuracy == json.loads((unbroken / "training.json").read_text())["exported"]["validation"]
    )


def test_kills_lose_nothing(command, unbroken, tmp_path):
    run = command(tmp_path)
    assert statuses(child(run, at="checkpoints/4")) == [-signal.SIGKILL]  # in the middle of a save
    assert saved_steps(tmp_path) == ["2", "4.orbax-checkpoint-tmp"]
    # After a save, with its validation unrecorded. The first rename is the start's.
    assert statuses(child(run, at="validation.jsonl", nth=2)) == [-signal.SIGKILL]
    assert (saved_steps(tmp_path), lines(tmp_path, "validation.jsonl")) == (["2", "4"], [])
    assert statuses(child(run, at="/export")) == [-signal.SIGKILL]
    assert main(run) == 0

    assert losses(tmp_path) == losses(unbroken)
    assert task_losses(tmp_path) == task_losses(unbroken)
    assert lines(tmp_path, "validation.jsonl") == lines(unbroken, "validation.jsonl")
    assert_same_last_weights(tmp_path, unbroken)
    weights = "export/model.safetensors"
    assert (tmp_path / weights).read_bytes() == (unbroken / weights).read_bytes()


def assert_same_last_weights(*folders):
    first, second = (
        ocp.StandardCheckpointer().restore(f / "checkpoints/8/params") for f in folders
    )
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_array_equal(first[name], second[name])


def test_two_processes_agree_with_one_and_stop_together(command, unbroken, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    one_episode = [
        "--gin.Episodes.count=1",
        "--gin.Validation.tasks=[]",
        "--gin.Training.save_every=8",
    ]
    workers = [
        child(
            command(
                tmp_path / "two", *f"--coordinator {address} --processes 2 --process-id {n}".split()
            ),
            command(tmp_path / "stopped", *one_episode),
            at="stopped/metrics.jsonl",  # which only the first process writes
            sending=signal.SIGTERM,
            env=os.environ | {"JAX_NUM_CPU_DEVICES": "1"},
        )
        for n in range(2)
    ]
    assert statuses(*workers) == [128 + signal.SIGTERM] * 2
    np.testing.assert_allclose(losses(tmp_path / "two"), losses(unbroken), atol=1e-4)
    assert task_losses(tmp_path / "two") == pytest.approx(task_losses(unbroken), abs=1e-3)
    assert lines(tmp_path / "two", "validation.jsonl") == lines(unbroken, "validation.jsonl")
    two, one = (
        params_of(load_checkpoint(f / "export").model) for f in (tmp_path / "two", unbroken)
    )
    np.testing.assert_allclose(two["head"], one["head"], atol=1e-3)

    assert saved_steps(tmp_path / "stopped") == [str(len(lines(tmp_path / "stopped")))] != ["8"]
    for name in ("stopped", "alone"):  # on another host count and mesh
        assert main(command(tmp_path / name, *one_episode, "--tensor", "2")) == 0
    np.testing.assert_allclose(losses(tmp_path / "stopped"), losses(tmp_path / "alone"), atol=1e-4)


def test_sigterm_saves_and_a_full_disk_keeps_that_save(command, unbroken, tmp_path):
    run = command(tmp_path, "--gin.Training.save_every=3")
    assert statuses(child(run, at="metrics.jsonl", sending=signal.SIGTERM)) == [
        128 + signal.SIGTERM
    ]
    assert saved_steps(tmp_path) == ["1"]
    before = files_of(tmp_path / "checkpoints/1")

    full = child(run, most_bytes=100_000, stderr=subprocess.PIPE, text=True)
    message = full.communicate(timeout=200)[1]
    assert (full.returncode, "File too large" in message) == (1, True), message
    assert files_of(tmp_path / "checkpoints/1") == before
    assert main(run) == 0
    assert losses(tmp_path) == losses(unbroken)


def test_a_loss_that_is_not_finite_is_not_saved(command, tmp_path, capsys):
    assert main(command(tmp_path, "--gin.Optimizer.learning_rate=1e38")) == 1
    assert "at step 1, which was not saved" in capsys.readouterr().err
    assert saved_steps(tmp_path) == []


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--gin.Optimizer.learning_rat=1", "did you mean Optimizer.learning_rate"),
        ("--gin.Training.steps='many'", "Training.steps must be a whole number"),
        ("--gin.Episodes.mixtures={'both':'a'}", "Episodes.mixtures must be a number"),
        ("--gin.Episodes.fusion='ensemble'", "trains with Episodes.shots=1"),
        ("--gin.T5Config.num_heads=3 --tensor 2", "does not divide the model's num_heads"),
        ("--devices 8", "JAX finds 4 cpu"),
        ("--gin.Episodes.shots=35", "uneven has fewer than 37 .* Episodes.exclude"),
        ("--gin.Episodes.shots=3", "Episodes.shots was 2, and is 3"),
        ("--gin.Training.steps=9", "Training.steps was 8, and is 9"),
        ("--gin.Episodes.exclude=['few']", "the hash of the training data was"),
    ],
)
def test_refusals_change_nothing(command, unbroken, capsys, flag, message):
    before = files_of(unbroken)
    assert main(command(unbroken, *flag.split())) == 1
    assert re.search(message, capsys.readouterr().err)
    assert files_of(unbroken) == before


def test_a_finished_run_trains_no_more(command, unbroken, tmp_path):
    folder = shutil.copytree(unbroken, tmp_path / "moved")
    assert main(command(folder, "--gin.Training.log_every=3")) == 0
    assert lines(folder) == lines(unbroken)
    shutil.rmtree(folder / "checkpoints")
    assert main(command(folder)) == 1
    assert lines(folder) == lines(unbroken)


def test_a_launcher_hears_of_progress_once_a_checkpoint_is_whole(command, tmp_path, monkeypatch):
    def tell():
        heard.append(saved_steps(tmp_path))

    heard = []
    monkeypatch.setattr("fidicl_jax.io.progress.launcher_mark", lambda: SimpleNamespace(touch=tell))
    assert main(command(tmp_path, "--gin.Training.steps=4", "--gin.Validation.tasks=[]")) == 0
    assert heard == [["2"]]


def test_hosts_must_load_the_same_weights(command, tiny_folder, tmp_path, monkeypatch, capsys):
    def from_another(work):
        value, key = work(), "the fingerprint of Model.pretrained"
        return value | {key: "other"} if isinstance(value, dict) and key in value else value

    monkeypatch.setattr(hosts, "from_first", from_another)
    monkeypatch.setattr(job, "jax", SimpleNamespace(process_count=lambda: 2))
    assert main(command(tmp_path, f"--gin.Model.pretrained='{tiny_folder}'")) == 1
    assert "Model.pretrained was 'other'" in capsys.readouterr().err


def test_a_live_folder_is_refused(command, tmp_path, capsys):
    with lock.FolderLock(tmp_path).held():
        assert main(command(tmp_path)) == 1
    assert "another run is using" in capsys.readouterr().err


def test_a_bucket_is_held_only_while_its_lease_is_renewed(monkeypatch, tmp_path):
    monkeypatch.setattr(lock, "RENEW_SECONDS", 0.1)
    folder = as_path(f"memory://{tmp_path.name}/run")
    first, second = lock.FolderLock(folder), lock.FolderLock(folder)
    with first.held(), pytest.raises(InputError, match="another run"), second.held():
        pass
    (folder / ".lease").write_text("of a run that was killed")
    with second.held():
        second.check()
        (folder / ".lease").write_text("of a run that took this one for dead")
        with pytest.raises(InputError, match="another run"):
            second.check()
    assert (folder / ".lease").read_text()
