"""What a result folder's report holds."""

import json
import subprocess
import sys
from statistics import fmean

import pytest
from bs4 import BeautifulSoup

from fidicl_jax.cli.main import main
from fidicl_jax.data import paper
from fidicl_jax.report import charts, examples, published, scores, sweeps, tables
from fidicl_jax.results.folder import Cell, Result, ResultFolder
from tests.report.folders import (
    SEVEN,
    page_of,
    plan,
    suite_mean,
    write,
)


def test_means_over_different_tasks_or_templates_never_share_a_table(tmp_path):
    write(
        tmp_path,
        plan(SEVEN, "zero-shot", 0),
        plan(SEVEN),
        plan(SEVEN, "concat"),
        plan(SEVEN[:-1], "readout"),
        drop=lambda cell: cell[:3] == ("cb", "GPT-3 style", "concat"),
    )
    found = {table.title: table for table in tables.headline(scores.read([tmp_path]))}
    assert {
        title: (table.columns[0].name, [r.setting.fusion for r in table.measured])
        for title, table in found.items()
    } == {
        "meta_test_7": ("meta_test_7", ["zero-shot", "fid"]),
        "mean of 7 tasks (meta_test_7 lacks some templates of cb)": ("mean of 7", ["concat"]),
        "mean of 6 tasks (meta_test_7 lacks story_cloze)": ("mean of 6", ["readout"]),
    }
    results = [one for one in ResultFolder(tmp_path).results() if one.cell.fusion == "fid"]
    shown = found["meta_test_7"].rows[1].values[0].mean
    assert shown == pytest.approx(100 * suite_mean(results, SEVEN))


@pytest.mark.parametrize(
    ("model", "nearest", "same"),
    [
        ("google/flan-t5-small", "Base T0", False),
        ("google/flan-t5-xxl", "XL T0", False),
        ("/large/disk/step-100", "Base T0", False),
        ("/mine/fid-icl-t5-lm-large", "Large T5-LM", False),
        ("qinyuany/concat-icl-t0-large", "Large T0", False),
        ("qinyuany/fid-icl-t5-lm-xl", "XL T5-LM", True),
        ("/hub/models--qinyuany--fid-icl-t0-3b/snapshots/0fc9", "XL T0", True),
    ],
)
def test_the_nearest_published_model(model, nearest, same):
    (found,) = published.nearest(model, ["fid", "readout"], published.MAIN)
    assert (str(found), found.is_checkpoint(model)) == (nearest, same)


def test_the_papers_headline_figure_follows_from_its_tasks():
    (best,) = published.nearest("qinyuany/fid-icl-t5-lm-xl", ["fid"], published.MAIN)
    assert best.mean(paper.SUITES["meta_test_11"], 16).mean == pytest.approx(60.0, abs=0.1)
    assert best.mean(["cb", "mine"], 16) is None


def test_a_sweeps_points_and_the_papers_are_over_the_same_tasks(tmp_path):
    write(tmp_path, plan(["cb", "copa", "wsc", "mine"]), plan(["cb", "copa", "mine"], shots=2))
    wide, shared = sweeps.along(scores.read([tmp_path]), "shots")
    assert (wide.tasks, len(wide.panels)) == (["cb", "copa", "mine"], 1)
    ours, theirs = shared.panels
    results = [one for one in ResultFolder(tmp_path).results() if one.cell.shots == 16]
    expected = 100 * suite_mean(results, ["cb", "copa"])
    assert ours.series[0].points["16"].mean == pytest.approx(expected)
    (table,) = tables.others(scores.read([tmp_path]))
    assert [row.setting.shots for row in table.rows] == [2, 16]
    assert table.rows[1].values[0] == wide.panels[0].series[0].points["16"]
    lines = paper.RESULTS.read_text().splitlines()
    starts = tuple(f"9,large,t5_lm,fid,2,none,{task}," for task in ("cb", "copa"))
    expected = fmean(float(line.split(",")[-1]) for line in lines if line.startswith(starts))
    assert theirs.series[0].label == "Large T5-LM fid"
    assert theirs.series[0].points["2"].mean == pytest.approx(expected)


def test_the_command_says_what_falls_short_and_tells_folders_apart(tmp_path, capsys):
    plans = plan(["copa"]), plan(["copa"], "zero-shot", 0)
    whole = write(tmp_path / "whole", *plans[:1], seeds=paper.SEEDS, query_rows={"copa": 100})
    short = write(
        tmp_path / "short",
        *plans,
        identity={"limit": 12},
        query_rows={"copa": 50},
        absent={"story_cloze": "Ask its makers."},
        notes=["Skipped 32 shots."],
        finished=False,
    )
    assert main(["report", str(whole), str(short), str(whole)]) == 0
    page = BeautifulSoup((whole / "report.html").read_bytes(), "html.parser")
    assert [len(run.select("li")) for run in page.select(".run")] == [0, 6]
    printed = capsys.readouterr().out
    for words in (
        "[1] flan-t5-small",
        "[2] flan-t5-small (sampled, unfinished)",
        "at most 12 queries",
        "50 of its 100 rows",
        "2 seeds",
        "story_cloze. Ask its makers.",
        "zero-shot averages 12 templates",
        "Skipped 32 shots.",
        "paper: Base T0",
    ):
        assert words in printed
        assert words in page.text


def test_bad_input_is_named_and_nothing_is_written(tmp_path, capsys):
    good, damaged = (write(tmp_path / name, plan(["mine"])) for name in ("good", "damaged"))
    cell = Cell("mine", "one", "fid", 16, 9, "none")
    ResultFolder(damaged).add("mine", Result(cell, 0, [0, 1], [0], [[0.0, 1.0]]))
    for arguments, words in (
        ([tmp_path / "nowhere"], "not a result folder"),
        ([write(tmp_path / "empty")], "no results yet"),
        ([good, damaged], "mine, one are damaged"),
        ([good, "--baseline", "fdi"], "unknown baseline"),
        ([good, "--metric", "macro-f1"], "unknown metric"),
        ([good, "--mean-over", "Training.seed"], "is not a study"),
        ([good, "--figures", good / "run.json"], "need a folder"),
        ([good, "--output", good / "run.json"], "must end in .html"),
        ([good, "--output", tmp_path / "nowhere" / "a.html"], "does not exist"),
    ):
        assert main(["report", *map(str, arguments)]) == 1
        assert words in capsys.readouterr().err
    assert not list(tmp_path.rglob("*.html"))


def test_the_report_needs_no_jax():
    code = "import sys, fidicl_jax.cli.report; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_chance_and_the_majority_are_those_of_the_queries(tmp_path):
    folder = ResultFolder(write(tmp_path, own=["one"]))
    cell, scored = Cell("mine", "one", "fid", 4, 0, "none"), [[0.0, 1.0]] * 2 + [[0.0] * 4] * 2
    folder.add("mine", Result(cell, 0, [0, 1, 2, 3], [1, 1, 1, 3], scored))
    (table,) = tables.headline(scores.read([tmp_path]))
    found = {row.label: row.values[0].mean for row in table.rows}
    assert found == {"fid, 4 shots": 50, "chance": 37.5, "majority": 75}


def test_each_task_has_its_own_metric_unless_one_is_named(tmp_path, capsys):
    write(tmp_path, plan(["a", "b"]), plan(["a", "b"], "concat"), f1=["b"])
    page = page_of(tmp_path)
    heads = [one.text for one in page.select("#accuracy tr:first-child th")]
    assert heads[1:] == ["mean of 2", "a (accuracy)", "b (macro-f1)"]
    assert page.select_one("#metrics h3").text.startswith("Accuracy in percent")
    results = [r for r in ResultFolder(tmp_path).results() if r.cell[::2][:2] == ("b", "concat")]
    shown = page.select_one("#accuracy tr:nth-child(2) td:last-child").text
    assert shown.startswith(f"{100 * fmean(result.score for result in results):.1f} ±")
    capsys.readouterr()
    page_of(tmp_path, "--metric", "macro-f1")
    assert "Left out, for want of the metric that is shown: a." in capsys.readouterr().out


def test_no_two_methods_share_a_style():
    names = ["mine", "fid", *map(str, range(40)), "zero-shot"]
    styles = charts.Styles(names)
    assert len({(styles(name)["color"], styles(name)["marker"]) for name in names}) == len(names)
    few = charts.Styles(["mine", "fid"])
    assert few("mine")["color"] != few("fid")["color"] == styles("fid")["color"]


def test_examples_are_bounded_and_can_be_left_out(tmp_path, monkeypatch):
    def texts(*flags):
        page = page_of(tmp_path, *flags)
        (task,) = json.loads(page.select_one("#data").text)["tasks"]
        return str(page), [query for one in task["templates"] for query in one["samples"][0]]

    write(tmp_path, plan(["mine"]), text="a secret " * 20, rows=100)
    page, many = texts()
    assert len(many) > 100 and "a secret" in page
    monkeypatch.setattr(examples, "_BYTES", 10_000)
    _, few = texts()
    assert few and len(json.dumps(few)) < 10_000
    page, none = texts("--no-examples")
    assert not none and "a secret" not in page
