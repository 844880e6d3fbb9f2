"""A folder never passes off old work as new, and has one writer."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

from fidicl_jax.cli.main import main
from fidicl_jax.fusion.methods import METHODS
from fidicl_jax.io import modules
from fidicl_jax.io.lock import FolderLock
from fidicl_jax.io.outputs import claimed
from fidicl_jax.model.tokenizer import Tokenizer
from tests import stores

MODEL = Path(__file__).parent / "released/ff060b6/model"
IDEA = """
from fidicl_jax import add_method
add_method("idea", shot_bias=lambda params, shots, query: shots.states @ query * {})
"""
TRAIN_GIN = """
Model.pretrained = "model"
Episodes.mixtures = {"few": 1}
Episodes.count = 1
Episodes.shots = 2
Episodes.queries = 2
Batching.row_sizes = 1
Batching.node_sizes = 1
Training.steps = 1
Validation.tasks = []
"""
CROSSFIT_GIN = """
Partition.test = ["few"]
CrossFit.seeds = [13]
Downstream.rates = [0.01]
Downstream.batches = [2]
Downstream.steps = 1
Downstream.beams = 1
Downstream.max_new_tokens = 1
"""
DATA = "--store store --dtype float32"
EVALUATE = f"evaluate --model model --tasks few --shots 2 --seeds 0 --output out {DATA}"
TRAIN = f"train --gin_file train.gin --workdir out {DATA}"
CROSSFIT = f"crossfit --gin_file crossfit.gin --model model --output out {DATA}"


@pytest.fixture
def fidicl(tmp_path, monkeypatch, capsys):
    """Gives the status and the messages. Each command loads its modules anew, as a process does."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fidicl_jax.config.data.has_extra", lambda: False)
    shutil.copytree(MODEL, "model", ignore=shutil.ignore_patterns("fidicl.json"))
    store = stores.Store(Path("store"), Tokenizer.from_folder(MODEL))
    stores.add_task(store, "few", {"train": stores.examples(60), "validation": stores.examples(4)})
    Path("train.gin").write_text(TRAIN_GIN)
    Path("crossfit.gin").write_text(CROSSFIT_GIN)

    def fidicl(command):
        try:
            return main(command.split()), " ".join(capsys.readouterr().err.split())
        finally:
            METHODS.pop("idea", None)
            modules.unload()

    return fidicl


def edit(path, change):
    content = json.loads(Path(path).read_text())
    change(content)
    Path(path).write_text(json.dumps(content))


def saved_from(name):
    edit("model/config.json", lambda config: config.update(_name_or_path=name))


@pytest.mark.parametrize(
    "command",
    [
        f"{EVALUATE} --fusion idea",
        f"{TRAIN} --gin.Episodes.fusion='idea'",
        f"{CROSSFIT} --in-context mine=model",
    ],
    ids=lambda command: command.split()[0],
)
def test_an_edited_method_is_refused(fidicl, command):
    command += " --module idea.py"
    if "crossfit" in command:
        Path("model/fidicl.json").write_text('{"format_version": 1, "fusion": "idea"}')
    # One that fails before its first result may be mended.
    Path("idea.py").write_text(IDEA.format("query[:, None]"))
    status, said = fidicl(command)
    assert status == 1 and "gave the shape" in said
    for factor, expected in (("1", 0), ("1  # a comment\n", 0), ("-1", 1)):
        Path("idea.py").write_text(IDEA.format(factor))
        status, said = fidicl(command)
        assert status == expected, said
        assert "does not record" not in said
    assert "holds another run" in said and "the hash of the method idea" in said


def test_results_that_record_no_method_extend_with_a_warning(fidicl):
    Path("idea.py").write_text(IDEA.format(1))
    command = f"{EVALUATE} --fusion idea --module idea.py"
    assert fidicl(command)[0] == 0
    edit("out/run.json", lambda run: run["identity"].popitem())
    status, said = fidicl(f"{command} --seeds 0,1")
    assert status == 0 and said.count("does not record the hash of the method idea") == 1
    assert len(list(Path("out/scores/few").iterdir())) == 2


def test_training_refuses_other_weights_under_the_same_name(fidicl):
    assert fidicl(TRAIN)[0] == 0
    tensors = load_file("model/model.safetensors")
    save_file({name: 2 * value for name, value in tensors.items()}, "model/model.safetensors")
    status, said = fidicl(TRAIN)
    assert status == 1 and "the fingerprint of Model.pretrained was '27d9d4c2d1c98902'" in said
    Path("model/model.safetensors").unlink()
    assert fidicl(TRAIN)[0] == 0


@pytest.mark.parametrize("command", [f"{EVALUATE} --fusion fid", TRAIN], ids=["evaluate", "train"])
def test_a_folder_keeps_the_layout_that_it_began_in(fidicl, command):
    assert fidicl(command)[0] == 0
    if command == TRAIN:
        edit("out/training.json", lambda summary: summary.pop("layout"))  # as 0.1.0 wrote it
    saved_from("google/t5-base-lm-adapt")
    status, said = fidicl(command)
    assert status == 0 and "out was begun in the t5 layout, and keeps it" in said
    shutil.rmtree("out")
    for _ in range(2):
        status, said = fidicl(command)
        assert status == 0 and "keeps it" not in said
    record = "out/export/fidicl.json" if command == TRAIN else "out/run.json"
    assert '"layout": "paper"' in Path(record).read_text()


def test_an_unknown_checkpoint_is_told_of_the_papers_layout(fidicl):
    said = fidicl(f"{EVALUATE} --fusion fid")[1]
    assert "in the t5 layout" in said and "--layout paper" in said


@pytest.mark.parametrize("command", [EVALUATE, CROSSFIT], ids=["evaluate", "crossfit"])
def test_a_second_writer_of_a_folder_is_refused(fidicl, command):
    shutil.rmtree("store")  # so the refusal comes before any work
    with FolderLock(Path("out")).held():
        status, said = fidicl(command)
    assert status == 1 and "another run is using out" in said
    shutil.rmtree("out")
    assert fidicl(command)[0] == 1
    assert not Path("out").exists()


@pytest.mark.parametrize(
    "command", ["forecast --records a.csv --predict b.csv", "experts --model model"]
)
def test_a_second_writer_of_an_output_is_refused(fidicl, command):
    with claimed(Path("out.csv")):
        status, said = fidicl(f"{command} --output out.csv")
    assert status == 1 and "another command is writing out.csv" in said


def test_a_damaged_score_file_has_a_remedy_that_works(fidicl):
    command = f"{EVALUATE} --fusion zero-shot"
    assert fidicl(command)[0] == 0
    (path,) = Path("out/scores/few").iterdir()
    whole = path.read_text()
    for text in ("", whole[:40], json.dumps(json.loads(whole) | {"gold": []})):
        path.write_text(text)
        for one in (command, "report out"):
            status, said = fidicl(one)
            assert status == 1 and path.name in said and "delete it and evaluate again" in said
    path.unlink()
    assert fidicl(command)[0] == 0
    assert path.read_text() == whole


FULL = """
import pathlib, resource, signal, sys
from contextlib import ExitStack
from fidicl_jax.training.logs import METRICS, Logs
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
logs = Logs(pathlib.Path(sys.argv[1]), 0, ExitStack())
resource.setrlimit(resource.RLIMIT_FSIZE, (1, 1))
try:
    logs.add(METRICS, {"step": 1, "loss": 1.0})
    logs.flush()
except OSError as error:
    print(error.filename)
"""


def test_a_full_disk_under_the_event_file_is_named(tmp_path):
    said = subprocess.check_output([sys.executable, "-c", FULL, tmp_path], text=True)
    assert said.strip() == str(tmp_path / "tensorboard")
