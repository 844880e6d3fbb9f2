"""A study's report."""

import pytest

from fidicl_jax.cli import report
from fidicl_jax.cli.main import main
from fidicl_jax.data import paper
from fidicl_jax.io.paths import as_path
from fidicl_jax.report import bindings, reproduction
from fidicl_jax.report.study import read as read_study
from fidicl_jax.results.folder import ResultFolder
from tests.report.folders import HOSTILE, SEVEN, log, page_of, plan, study, suite_mean, write


def test_labels_hold_only_the_bindings_that_differ():
    runs = [{"A.a": 1, "B.b": n, "Training.workdir": str(n)} for n in (1, 1, [2])] + [{"C.c": 1}]
    assert bindings.differing(runs) == ([["B.b=1"], ["B.b=1"], ["B.b=[2]"], []], [])
    runs = [
        {"A.a": a, "B.b": b, "Model.shape": {"x": x, "y": 0}} for a, b, x in ("100", "010", "001")
    ]
    assert bindings.differing(runs) == (
        [["A.a=1"], ["B.b=1"], ["Model.shape.x=1"]],
        ["A.a=0", "B.b=0", "Model.shape.x=0"],
    )


def test_the_papers_table_is_whole_and_says_where_ours_falls_short(tmp_path, capsys):
    concat = plan(SEVEN, "concat", 4)
    write(tmp_path / "whole/results", concat, seeds=paper.SEEDS, model="qinyuany/concat-icl-t0-3b")
    plans = plan(["cb", "copa"]), plan(["cb"], perturbation="no_label")
    write(tmp_path / "short/results", *plans, identity={"limit": 12})
    failed = {"status": "failed", "settings": {"Evaluation.fusion": "fid"}}
    study(
        tmp_path,
        {"name": "whole", "paper": "xl/t0"},
        {"name": "short", "paper": "xl/t5_lm"},
        {"name": "broken", "paper": "base/t0", **failed},
    )
    found = {
        table.title.split(":")[0]: table for table in reproduction.tables(read_study(tmp_path))
    }
    assert found.keys() == {"Table 7", "Table 11"}
    rows = {row.name: row for row in found["Table 7"].rows}
    lines = [line for line in paper.RESULTS.read_text().splitlines() if line.startswith("7,")]
    assert len(rows) == len({tuple(line.split(",")[:5]) for line in lines})

    (whole,) = rows["XL T0 concat, 4 shots"].ours
    assert (whole.mean.theirs, whole.shortfalls, whole.is_checkpoint) == (70.4, [], True)
    ours = 100 * suite_mean(ResultFolder(tmp_path / "whole/results").results(), SEVEN)
    assert whole.mean.difference.mean == pytest.approx(ours - 70.4)
    (short,) = rows["XL T5-LM fid, 16 shots"].ours
    assert short.mean.theirs == pytest.approx((67.0 + 92.3) / 2)
    assert short.shortfalls == ["sampled", "lacks 9 tasks", "2 seeds"]
    assert [rows[f"Base T0 {one}, 16 shots"].why_none for one in ("fid", "concat", "t-few")] == [
        "broken failed",
        "not run",
        "not run",
    ]
    assert rows["Large (quoted) hypert5-lora, 16 shots"].why_none == "method not offered"
    page, printed = page_of(tmp_path), capsys.readouterr().out
    for words in ("Not a reproduction", "1 of our 2 rows", whole.mean.difference.figure):
        assert words in printed
        assert words in page.select_one("#paper").text


def test_a_study_shows_whatever_its_runs_have_left(tmp_path, capsys):
    log(tmp_path / "long", [2.0] * 5000, [0.3, 0.5, 0.4], {"step": 20, "validation": 0.5})
    log(tmp_path / "diverged", [3.0, 1e30, float("nan")])
    write(tmp_path / "long/results", plan(["mine"]), plan(["mine"], shots=2))
    write(tmp_path / "diverged/results", finished=False)
    write(tmp_path / "best/results", plan(["mine"]))
    study(
        tmp_path,
        {"name": "long", "settings": {"Optimizer.learning_rate": 0.1, "A.b": HOSTILE}},
        {"name": "diverged", "status": "failed", "settings": {"Optimizer.learning_rate": 9}},
        {"name": HOSTILE, "status": "blocked", "settings": {"A.b": 1}},
        {"name": "best", "candidates": ["long", "diverged"], "selected": "long"},
        baseline="diverged",
    )
    page = page_of(tmp_path, "--baseline", "long")
    assert not page.select("#planted, [src], link")
    assert [len(run.history.loss) for run in read_study(tmp_path).runs] == [200, 2, 0, 0]
    loss, validation = (one.text for one in page.select("#curves svg"))
    assert "diverged (failed)" in loss and "long" in validation and "diverged" not in validation
    assert page.select("#differences svg")
    assert page.select("#shots svg")
    assert not page.select("#paper")
    capsys.readouterr()
    report.print_summary([tmp_path])
    printed = capsys.readouterr().out
    assert "\x1b" not in printed
    assert "Difference from diverged: nothing shares a result" in printed
    for words in (
        "4 runs: 2 finished, 1 blocked, 1 failed",
        "Optimizer.learning_rate=9",
        "Chose long by validation score, among long (50.0), diverged (no score)",
    ):
        assert words in printed
        assert words in page.text


def test_many_curves_are_split_and_a_work_folder_has_its_own(tmp_path):
    names = [f"run{n}" for n in range(11)]
    for name in names:
        log(tmp_path / name, [1.0])
    study(tmp_path, *({"name": name} for name in names))
    assert [one.text.count("run") for one in page_of(tmp_path).select("#curves svg")] == [6, 5]
    assert page_of(tmp_path / "run0").select("#curves svg")


def test_a_study_in_a_bucket(tmp_path):
    folder = as_path(f"memory://{tmp_path.name}/study[1]")
    log(folder / "one", [1.0])
    write(folder / "one" / "results", plan(["mine"]))
    page = page_of(study(folder, {"name": "one"}, {"name": "two", "status": "pending"}))
    assert page.select("#curves svg")
    assert page.select("#accuracy svg")


def test_bad_studies_are_named(tmp_path, capsys):
    good, torn = (study(tmp_path / name, {"name": "one"}) for name in ("good", "torn"))
    (log(torn / "one", []) / "metrics.jsonl").write_text('{"step": 1, "lo')
    results = write(good / "one/results", plan(["mine"]))
    for arguments, words in (
        ([good, "--baseline", "ome"], "did you mean one?"),
        ([results, good], "report on it alone"),
        ([torn], "metrics.jsonl is damaged"),
        ([study(tmp_path / "odd", {"name": 7})], "study.json is damaged"),
    ):
        assert main(["report", *map(str, arguments)]) == 1
        assert words in capsys.readouterr().err
    assert not list(tmp_path.rglob("*.html"))
