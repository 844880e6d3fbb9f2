import csv
import json
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fidicl_jax.cli.main import main
from fidicl_jax.crosstask.forecast import validation
from fidicl_jax.crosstask.forecast.job import Forecast
from fidicl_jax.data import paper

TABLE_7 = ["--target", "accuracy", "--keep", "table=7", "--drop", "task=avg_*"]


def write(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


@pytest.fixture
def forecast(capsys):
    def run(records, *flags):
        assert main(["forecast", "--records", str(records), "--json", *map(str, flags)]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def bigbench():
    """A family's skill shows in the task `telling`, and in no `flat` one."""
    skills = {"GPT": 0.1, "Gopher": 0.5, "PaLM": 0.3, "BIG-G T=0": 0.2, "other": 0.0}
    tasks = ["flat0", "flat1", "telling", "also", "never"]
    rows = []
    for (family, skill), size, task, shots, preferred in product(
        skills.items(), (7, 8, 9), tasks, (0, 1), (True, False)
    ):
        score = {"telling": skill + size / 20, "also": 100 * (skill + size / 30), "never": 0}.get(
            task, 0.4
        )
        counts = dict.fromkeys(
            ["non_embedding_params", "flop_matched_non_embedding_params", "total_params"], 10**size
        )
        rows.append(
            {"task": task, "subtask": f"{task}:a", "model_family": family, "model_name": f"{size}b"}
            | counts
            | {"n_shot": shots, "metric_name": "rougeLsum" if task == "also" else "exact_str_match"}
            | {"is_preferred_metric": preferred, "score": score}
        )
    return rows


@pytest.mark.parametrize(
    ("flags", "least"),
    [(["--folds", 3, "--epochs", 60], 0.7), pytest.param([], 0.85, marks=pytest.mark.slow)],
)
def test_the_papers_table_is_predictable_until_it_is_shuffled(forecast, tmp_path, flags, least):
    assert forecast(paper.RESULTS, *TABLE_7, *flags)["r2"] > least
    rows = [
        r
        for r in csv.DictReader(paper.RESULTS.read_text().splitlines())
        if r["table"] == "7" and not r["task"].startswith("avg")
    ]
    scores = np.random.default_rng(0).permutation([row["accuracy"] for row in rows])
    shuffled = [row | {"accuracy": score} for row, score in zip(rows, scores, strict=True)]
    assert forecast(write(tmp_path / "shuffled.csv", shuffled), *TABLE_7, *flags)["r2"] < 0.02


def test_every_baseline_learns_something(forecast):
    names = "offsets,factors,task-neighbours,system-neighbours,forest,boosting"
    found = forecast(paper.RESULTS, *TABLE_7, "--predictors", names, "--folds", 3)["predictors"]
    assert list(found) == names.split(",")
    assert all(one["r2"] > 0 for one in found.values())


def test_the_library_call_gives_the_commands_figures_and_prints_nothing(forecast, capsys):
    filters = {"target": "accuracy", "keep": ["table=7"], "drop": ["task=avg_*"]}
    found = Forecast(records=paper.RESULTS, predictors=["offsets"], folds=2, **filters).run()
    assert capsys.readouterr() == ("", "")
    printed = forecast(paper.RESULTS, *TABLE_7, "--predictors", "offsets", "--folds", 2)
    assert printed == {"format_version": 1, **found}


@given(st.lists(st.integers(0, 40), min_size=30, max_size=90).filter(lambda x: len({*x}) >= 10))
def test_a_group_is_never_split_and_is_tested_once(groups):
    groups = np.array(groups)
    folds = validation.folds(groups, 10)
    assert (sum(fold.test for fold in folds) == 1).all()
    for fold in folds:
        parts = [{*groups[mask]} for mask in fold]
        assert all(parts)
        assert sum(map(len, parts)) == len({*groups})


def test_bigbench_records_are_filtered_and_scaled(forecast, tmp_path):
    found = forecast(
        write(tmp_path / "b.csv", bigbench()), "--split", "L1", "--predictors", "forest"
    )
    assert found["records"] == 4 * 3 * 4 * 2
    assert "is_preferred_metric" not in found["features"]
    assert found["rmse"] < 0.1


@pytest.mark.parametrize("search", ["greedy", "random", "beam"])
def test_small_bench_finds_a_telling_task(forecast, tmp_path, search):
    rows = [row for row in bigbench() if not row["task"].startswith("flat")]
    noise = np.random.default_rng(0)
    rows += [
        row | {"task": "noise", "subtask": "noise", "score": noise.random()}
        for row in rows
        if row["task"] == "telling"
    ]
    rows += [
        row | {"task": f"t{n}", "subtask": f"t{n}"}
        for n in range(6)
        for row in rows
        if row["task"] == "telling"
    ]
    flags = "--small-bench", 2, "--search", search, "--tries", 9, "--predictors", "offsets"
    found = forecast(write(tmp_path / "b.csv", rows), *flags)
    assert len({*found["tasks"]} - {"noise"}) == 2
    assert (found["dev_family"], found["test_family"]) == ("GPT", "Gopher")


def test_settings_that_were_never_run(forecast, tmp_path):
    rows = [
        {"size": 10**n, "task": task, "score": n + 5 * (task == "b")}
        for n, task in product(range(1, 9), "ab")
    ] * 4
    records = write(tmp_path / "r.csv", [row for row in rows if row["score"] != 4])
    unrun = write(tmp_path / "u.csv", [{"Task": "a", "size": "1e4", "note": "=1"}])
    forecast(
        records, "--predict", unrun, "--output", tmp_path / "o.jsonl", "--folds", 2, "--epochs", 200
    )
    assert json.loads((tmp_path / "o.jsonl").read_text())["prediction"] == pytest.approx(4, abs=0.4)


@pytest.mark.parametrize(
    ("scores", "flags", "cause"),
    [
        ("1234", "--target acuracy", "no column 'acuracy'"),
        ("1111", "", "constant"),
        ("12x4", "", "line 4: the target score is 'x', not a number"),
        ("1234", "", "4 group(s) of records are too few for 10 folds"),
        ("1234", "--group-by tsak", "did you mean task"),
        ("1234", "--keep task=z", "no record"),
        ("1234", "--predictors mpl", "unknown predictor"),
        ("1234", "--small-bench 1", "unknown column 'model_family'"),
    ],
)
def test_bad_records(tmp_path, capsys, scores, flags, cause):
    records = write(tmp_path / "r.csv", [{"task": n, "score": one} for n, one in enumerate(scores)])
    assert main(["forecast", "--records", str(records), *flags.split()]) == 1
    assert cause in capsys.readouterr().err


def test_other_spellings_are_the_same_setting(forecast, tmp_path):
    rows = [
        {"task": t, "shots": k, "score": 5 * len(t) + k}
        for t, k in product(["rte", "café"], range(6))
    ]
    flags = "--predictors", "offsets", "--folds", 3
    clean = forecast(write(tmp_path / "clean.csv", rows), *flags)
    rows[1]["task"], rows[7]["task"], rows[8]["shots"] = "RTE", "cafe\u0301", "2.0"
    assert forecast(write(tmp_path / "typed.csv", rows), *flags) == clean
