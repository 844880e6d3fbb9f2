import csv
import json
import os
import socket
import subprocess
import sys
from dataclasses import replace
from itertools import islice

import jax
import numpy as np
import pytest

from fidicl_jax import FidiclWarning, InputError
from fidicl_jax.evaluation.evaluate import evaluate_learners
from fidicl_jax.evaluation.protocol import Protocol
from fidicl_jax.evaluation.task_data import TaskData
from fidicl_jax.fusion.engine import Engine
from fidicl_jax.io import progress
from fidicl_jax.learners.registry import make_learners
from fidicl_jax.model.sharding import make_mesh
from fidicl_jax.results.folder import ResultFolder
from tests import stores

PROTOCOL = Protocol(tasks=["both"], shots=[2, 4], seeds=[0, 1])


@pytest.fixture(scope="module")
def store(tmp_path_factory, checkpoint):
    return stores.small_store(tmp_path_factory.mktemp("store"), checkpoint.tokenizer)


@pytest.fixture
def run(checkpoint, store, tmp_path):
    def run(fusions=("fid",), folder="out", **changes):
        learners = make_learners(checkpoint, fusions, make_mesh(jax.devices()[:1]))
        evaluate_learners(
            checkpoint, learners, store, replace(PROTOCOL, **changes), tmp_path / folder
        )
        return {result.cell: result for result in ResultFolder(tmp_path / folder).results()}

    return run


def test_held_queries_score_as_fresh_ones_and_are_encoded_once(run, checkpoint, store, monkeypatch):
    encoded, encode = [], Engine.encode
    monkeypatch.setattr(
        Engine, "encode", lambda e, groups: encoded.append(len(groups)) or encode(e, groups)
    )
    results = run(tasks=["many"], perturbations=["none", "no_label"])
    assert encoded == [9] + [1] * 8
    data = TaskData(store, store.select("many").tasks[0])
    fresh = make_learners(checkpoint, ["fid"])["fid"](data.supports(4, 1))(data.queries(None)[0])
    held = results["many", "many template", "fid", 4, 1, "none"]
    np.testing.assert_allclose(held.scores, list(fresh), atol=1e-4)


def test_the_table_and_the_record(run, tmp_path):
    run(["zero-shot", "fid", "readout"], perturbations=["none", "other_task"])
    with (tmp_path / "out/results.csv").open() as file:
        rows = list(csv.DictReader(file))
    names = "model task template fusion shots seed perturbation scored skipped accuracy"
    assert list(rows[0]) == names.split()
    assert len(rows) == 2 * (1 + 2 * 8)
    record = json.loads((tmp_path / "out/run.json").read_text())
    assert record["finished"] and record["versions"]["jax"] == jax.__version__


def test_rank_classification_agrees_with_t5(run):
    from t5.evaluation.metrics import rank_classification

    for result in run(["zero-shot", "fid"]).values():
        targets = [
            ((query, choice), choice == gold, 1.0, 2)
            for query, (gold, scores) in enumerate(zip(result.gold, result.scores, strict=True))
            for choice in range(len(scores))
        ]
        theirs = rank_classification(targets, np.ravel(result.scores), len(result.scores[0]))
        assert 100 * result.accuracy == pytest.approx(theirs["accuracy"])


def test_a_query_that_is_a_shot_is_skipped(run):
    options = {"tasks": ["few"], "shots": [40], "seeds": [0], "perturbations": ["none", "no_input"]}
    for result in run(**options).values():
        assert (result.skipped, result.rows) == (2, list(range(40, 50)))
    assert all(
        len(one.rows) == 12 for one in run(folder="kept", keep_overlap=True, **options).values()
    )


def test_too_many_shots_are_skipped_with_a_message(run):
    with pytest.warns(FidiclWarning, match="Skipped 41 shots.*: few"):
        assert {cell.task for cell in run(shots=[41], seeds=[0])} == {"many"}


def test_a_larger_limit_holds_the_smaller_sample(store):
    data = TaskData(store, store.select("few").tasks[0])
    three, six = ({query.row for query in data.queries(limit)[0]} for limit in (3, 6))
    assert len(three) == 3 and three < six and six != set(range(38, 44))


def test_a_stopped_run_resumes(run, tmp_path, monkeypatch):
    totals = []

    def track(results, total, unit, **_):
        if unit == "results" and total:
            totals.append(total)
        if totals == [8] and total == 8:
            yield from islice(results, 3)
            raise KeyboardInterrupt
        yield from results

    monkeypatch.setattr(progress, "track", track)
    with pytest.raises(KeyboardInterrupt):
        run()
    assert len((tmp_path / "out/results.csv").read_text().splitlines()) == 1 + 3
    run(shots=[2], seeds=[0], tasks=["few"])
    assert not ResultFolder(tmp_path / "out").read_record().finished
    resumed = run()
    assert totals == [8, 5]
    assert resumed == run(folder="unbroken")
    with pytest.raises(InputError, match="limit was None, and is 3"):
        run(limit=3)


WORKER = """
import sys, jax
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), cluster_detection_method="deactivate")
for name in ("seqio", "tensorflow", "datasets", "tasksource"):
    sys.modules[name] = None
from fidicl_jax.cli.main import main
sys.exit(main(["evaluate", *sys.argv[3:]]))
"""


def test_two_processes_without_seqio_agree_with_one(run, store, tiny_folder, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    flags = (
        f"--model {tiny_folder} --store {store.root} --tasks few --fusion fid --shots 2 --seeds 0"
    )
    workers = [
        subprocess.Popen(
            [
                sys.executable,
                "-c",
                WORKER,
                address,
                str(n),
                *flags.split(),
                "--dtype",
                "float32",
                "--output",
                tmp_path / f"host{n}",
            ],
            env=os.environ | {"JAX_NUM_CPU_DEVICES": "1"},
        )
        for n in range(2)
    ]
    try:
        assert [worker.wait(240) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    assert not (tmp_path / "host1").exists()
    (shared,) = ResultFolder(tmp_path / "host0").results()
    alone = run(tasks=["few"], shots=[2], seeds=[0])[shared.cell]
    np.testing.assert_allclose(shared.scores, alone.scores, atol=1e-4)
