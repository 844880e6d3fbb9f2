"""A release's token store serves, and its work folders go on as they would have."""

import json
import math
import subprocess
import sys
from pathlib import Path

import pytest

from fidicl_jax import InputError, load_checkpoint, load_run
from fidicl_jax.data.store import Store
from tests.released import scenes
from tests.released.comparing import assert_holds, stamps


def test_a_store_serves_the_same_examples(release):
    store = Store(Path("store"), load_checkpoint("model").tokenizer)
    assert json.loads(json.dumps(scenes.first_examples(store, scenes.TASKS))) == release["store"]


def test_a_build_finds_the_stores_tokens_and_makes_none_again(release):
    before = stamps("store/*/tokens/*")
    # In a child, since tasks cannot be taken out of the registry again.
    subprocess.run([sys.executable, "-m", "fidicl_jax", *scenes.BUILD.split()], check=True)
    assert stamps("store/*/tokens/*") == before


def assert_same_steps(workdir, wanted):
    found = scenes.metrics(workdir)
    # On four devices, the release's own norms for MAML differ by 0.05% from those on one.
    norms = [[line.pop("grad_norm") for line in lines] for lines in (found, wanted)]
    assert_holds(found, wanted)
    assert norms[0] == pytest.approx(norms[1], rel=1e-2)


def resume(release, fidicl, name):
    wanted, workdir = release["runs"][name], Path("stopped", name)
    before = scenes.metrics(workdir)
    printed = fidicl(f"train --gin_file {name}.gin --workdir {workdir}")
    assert f"Resuming from step {len(before)} " in printed.err
    assert scenes.metrics(workdir)[: len(before)] == before
    assert len(before) == wanted["stopped_at"] < len(wanted["metrics"])
    return wanted, workdir


@pytest.mark.parametrize("name", [name for name in scenes.RUNS if name != "own"])
def test_a_stopped_run_ends_as_the_releases_unbroken_one(release, fidicl, name):
    wanted, workdir = resume(release, fidicl, name)
    assert_same_steps(workdir, wanted["metrics"])
    assert_holds(scenes.lines(workdir / "validation.jsonl"), wanted["validation"])
    exported = json.loads((workdir / "training.json").read_text())["exported"]
    wanted["exported"].get("system", {}).pop("origin", None)  # the model's path, which has moved
    assert_holds(exported, wanted["exported"])
    run = load_run(workdir)
    best, again = map(load_checkpoint, (run.export, run.at(exported["step"])))
    assert (again.fingerprint, again.record) == (best.fingerprint, best.record)


def test_a_releases_checkpoint_is_exported_unless_it_lacks_its_system(release):
    run = load_run("stopped/matched")
    assert load_checkpoint(run.at(run.steps[-1])).record.fusion == "fid-matched"
    run = load_run("stopped/heads")
    with pytest.raises(InputError, match="finish the run first"):
        run.at(run.steps[-1])


def test_a_stopped_run_with_dropout_and_a_users_method_resumes(release, fidicl):
    """Which units are dropped is not promised, so its losses may differ from the release's."""
    wanted, workdir = resume(release, fidicl, "own")
    found = scenes.metrics(workdir)
    assert [line["step"] for line in found] == [line["step"] for line in wanted["metrics"]]
    assert all(math.isfinite(line["loss"]) for line in found)
    assert load_checkpoint(workdir / "export").record.fusion == "released-own"


def test_a_finished_run_with_adafactor_is_lengthened(release, fidicl):
    printed = fidicl(f"{scenes.LENGTHENED} --workdir study/first")
    assert "Resuming from step 8 " in printed.err
    assert_same_steps("study/first", release["study"]["lengthened"])
