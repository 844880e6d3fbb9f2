import json
import os
import shutil
import subprocess
import sys
from statistics import NormalDist, fmean

import numpy as np
import pytest
from bs4 import BeautifulSoup

from fidicl_jax.cli import report
from fidicl_jax.cli.main import main
from fidicl_jax.data import paper
from fidicl_jax.io.paths import as_path
from fidicl_jax.report import (
    bindings,
    intervals,
    paired,
    published,
    reproduction,
    scores,
    sweeps,
    tables,
)
from fidicl_jax.report.study import read as read_study
from fidicl_jax.results.folder import Cell, EvaluationRecord, Result, ResultFolder
from fidicl_jax.results.study_folder import StudyFolder, StudyRun
from fidicl_jax.results.summary import task_means

SEVEN = paper.SUITES["meta_test_7"]
HOSTILE = "</title></svg><img id=planted src=x><script>document.title=1</script>\"'{{7*7}}\x1b[2J"


def write(path, *plans, seeds=(0, 1), own=("one", "two"), drop=lambda cell: False, **run):
    """Each plan is tasks, fusion, shots and perturbation."""
    folder, random, templates = ResultFolder(path), np.random.default_rng(0), {}
    for tasks, fusion, shots, perturbation in plans:
        for task in tasks:
            facts = paper.HELD_OUT.get(task)
            templates[task] = facts.templates if facts else list(own)
            extra = facts.zero_shot_templates if facts and not shots else []
            for index, template in enumerate(templates[task] + extra):
                for seed in seeds if shots else [0]:
                    cell = Cell(task, template, fusion, shots, seed, perturbation)
                    drawn = random.normal(size=(12, 2)).round(2).tolist()
                    if not drop(cell):
                        result = Result(cell, 0, list(range(12)), [0] * 12, drawn)
                        folder.add(f"{list(templates).index(task)}-{index}", result)
    usual = {"model": "google/flan-t5-small", "identity": {"limit": None}, "query_rows": {}}
    rest = {"config": {}, "versions": {}, "data_hashes": {}, "finished": True}
    folder.write_record(EvaluationRecord(templates=templates, **usual | rest | run))
    return path


def plan(tasks, fusion="fid", shots=16, perturbation="none"):
    return tasks, fusion, shots, perturbation


def suite_mean(results, tasks):
    means = task_means((result.cell, result.accuracy) for result in results)
    return fmean(means[task] for task in tasks)


def task_estimate(correct):
    """From an array of templates by seeds by queries."""
    rows = np.arange(correct.shape[2])
    return intervals.of_task(
        {
            Cell("task", str(t), "fid", 16, s, "none"): intervals.Outcomes(rows, correct[t, s])
            for t, s in np.ndindex(correct.shape[:2])
        }
    )


def test_repeating_the_queries_does_not_narrow_an_interval():
    once = (np.arange(400) % 2 == 0)[None, None]
    assert task_estimate(once).margin == pytest.approx(196 * (0.25 / 400) ** 0.5, rel=0.01)
    assert task_estimate(np.tile(once, (10, 5, 1))) == pytest.approx(task_estimate(once))


def test_a_small_flawless_sample_is_not_certain():
    estimate = task_estimate(np.ones((3, 1, 10), bool))
    assert estimate.low < 85
    assert estimate.high == 100


@pytest.mark.parametrize(("by_query", "by_seed"), [(2, 0), (0, 0.5), (1, 0.3)])
def test_intervals_cover_the_truth(by_query, by_seed):
    random, covered = np.random.default_rng(0), []
    for _ in range(400):
        ease = by_query * random.normal(size=100) + by_seed * random.normal(size=(5, 1))
        estimate = task_estimate(ease + random.normal(size=(4, 5, 100)) > 0)
        covered.append(estimate.low <= 50 <= estimate.high)
    assert 0.92 <= fmean(covered) <= 0.995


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
        title: (table.columns[0].name, [r.setting.fusion for r in table.rows if not r.is_published])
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
    wide, shared = sweeps.charts(scores.read([tmp_path]), "shots")
    assert (wide.tasks, len(wide.panels)) == (["cb", "copa", "mine"], 1)
    ours, theirs = shared.panels
    results = [one for one in ResultFolder(tmp_path).results() if one.cell.shots == 16]
    expected = 100 * suite_mean(results, ["cb", "copa"])
    assert ours.series[0].points["16"].mean == pytest.approx(expected)
    (table,) = tables.others(scores.read([tmp_path]))
    assert [row.setting.shots for row in table.rows] == [16, 2]
    assert table.rows[0].values[0] == wide.panels[0].series[0].points["16"]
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
        ([good, "--output", good / "run.json"], "must end in .html"),
        ([good, "--output", tmp_path / "nowhere" / "a.html"], "does not exist"),
    ):
        assert main(["report", *map(str, arguments)]) == 1
        assert words in capsys.readouterr().err
    assert not list(tmp_path.rglob("*.html"))


def test_the_report_needs_no_jax():
    code = "import sys, fidicl_jax.cli.report; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_a_browser_draws_every_section_and_data_stays_text(tmp_path, capsys):
    tasks = ["copa", HOSTILE]
    folder = write(
        tmp_path / "results",
        plan(tasks),
        plan(tasks, shots=2),
        plan(tasks, perturbation="other_task"),
        plan(tasks, "<b id=planted>"),
        own=(HOSTILE, "items"),
        model=HOSTILE,
        notes=[HOSTILE],
        identity={HOSTILE: HOSTILE},
    )
    assert main(["report", str(folder)]) == 0
    assert "\x1b" not in capsys.readouterr().out
    flags = ["--headless", "--dump-dom", "--no-first-run", *["--no-sandbox"] * (os.geteuid() == 0)]
    unwanted = "gpu", "quic", "background-networking", "component-update", "sync"
    flags += [f"--disable-{name}" for name in unwanted]
    address = (folder / "report.html").as_uri()
    command = ["chromium", *flags, f"--user-data-dir={tmp_path / 'profile'}", address]
    dom = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout
    page = BeautifulSoup(dom, "html.parser")

    assert page.title.text.startswith("Evaluation of")
    assert not page.select("#planted, script, [src], link, a:not([href^='#'])")
    assert page.select_one(".run h3").text == page.select(".run li")[-1].text == HOSTILE
    assert HOSTILE in [one.text for one in page.select("#accuracy figcaption")]
    assert len(page.select("#templates circle")) == 2 * (8 + 2)
    assert any(one.text.startswith(HOSTILE) for one in page.select("#templates circle title"))
    for section in ("accuracy", "shots", "perturbations"):
        assert page.select(f"#{section} .mark.hollow")
        assert page.select(f"#{section} .mark:not(.hollow)")
    assert "Large T5-LM fid" in page.select_one("#shots .paper .legend").text


def study(path, *runs, baseline=None):
    StudyFolder(path).write([StudyRun(**{"status": "finished"} | run) for run in runs], baseline)
    return path


def log(path, losses, scores=(), exported=None):
    """Validation comes every ten steps."""
    path.mkdir(parents=True, exist_ok=True)
    for name, key, values, every in (
        ("metrics", "loss", losses, 1),
        ("validation", "accuracy", scores, 10),
    ):
        lines = (json.dumps({"step": n * every, key: one}) for n, one in enumerate(values, 1))
        (path / f"{name}.jsonl").write_text("".join(f"{line}\n" for line in lines))
    summary = {"format_version": 1, "settings": {}, "exported": exported}
    (path / "training.json").write_text(json.dumps(summary))
    return path


def page_of(folder, *arguments):
    assert main(["report", str(folder), *arguments]) == 0
    return BeautifulSoup((folder / "report.html").read_bytes(), "html.parser")


def difference(ours, theirs):
    """From two arrays of templates by seeds by queries."""
    rows = np.arange(ours.shape[2])
    return intervals.of_pairs(
        {
            Cell("task", str(t), "fid", 16, s, "none"): tuple(
                intervals.Outcomes(rows, side[t, s]) for side in (ours, theirs)
            )
            for t, s in np.ndindex(ours.shape[:2])
        }
    )


@pytest.mark.parametrize(("by_query", "by_seed"), [(1, 0), (0.3, 0.3)])
def test_paired_intervals_cover_the_truth_and_cancel_what_is_shared(by_query, by_seed):
    random, found = np.random.default_rng(0), []
    # A mark is the sign of a normal, so the gain from a shift is known.
    spread = (3**2 + 0.3**2 + by_query**2 + by_seed**2 + 0.5**2) ** 0.5
    truth = 100 * (NormalDist().cdf(0.6 / spread) - 0.5)
    for _ in range(300):
        shared = 3 * random.normal(size=150) + 0.3 * random.normal(size=(5, 1))
        ours, theirs = (
            shared
            + by_query * random.normal(size=150)
            + by_seed * random.normal(size=(5, 1))
            + random.normal(shift, 0.5, size=(2, 5, 150))
            > 0
            for shift in (0.6, 0)
        )
        found.append(difference(ours, theirs))
    assert 0.92 <= fmean(one.low <= truth <= one.high for one in found) <= 0.995
    assert fmean(one.margin for one in found) < task_estimate(ours).margin


def test_queries_pair_by_row_and_not_by_place():
    def marks(rows, correct):
        return intervals.Outcomes(np.array(rows), np.array(correct, bool))

    cell = Cell("task", "one", "fid", 16, 0, "none")
    ours = marks([1, 5, 5, 7], [0, 1, 1, 0])
    assert intervals.of_pairs({cell: (ours, marks([7, 5, 5, 9], [0, 0, 1, 1]))}).figure == "+33.3"
    assert intervals.of_pairs({cell: (ours, marks([2], [1]))}) is None


def test_each_runs_own_method_meets_the_baselines_on_what_both_have(tmp_path):
    write(tmp_path / "base/results", plan(["a", "b"]), plan(["a", "b"], "zero-shot", 0))
    write(tmp_path / "same/results", plan(["a"]), drop=lambda cell: cell.seed == 1)
    write(tmp_path / "best/results", plan(["a", "b"], "ensemble"), plan(["a", "b"], "concat"))
    write(tmp_path / "plain/results", plan(["b", "a"], "zero-shot", 0))
    study(
        tmp_path,
        {"name": "base"},
        {"name": "same"},
        {"name": "trained", "settings": {"Episodes.fusion": "ensemble"}},
        {"name": "best", "selected": "trained", "settings": {"Evaluation.fusion": ["auto"]}},
        {"name": "plain"},
        baseline="base",
    )
    both, one = paired.differences(read_study(tmp_path))
    assert [(row.model, row.values[0].mean) for row in one.rows] == [("same", 0)]
    assert [row.setting.fusion for row in both.rows] == ["ensemble", "zero-shot"]

    def mean(name, fusion):
        results = ResultFolder(tmp_path / name / "results").results()
        return 100 * suite_mean([one for one in results if one.cell.fusion == fusion], ["a", "b"])

    gap = mean("plain", "zero-shot") - mean("base", "fid")
    assert both.rows[1].values[0].mean == pytest.approx(gap)
    swapped, _ = paired.differences(read_study(tmp_path, "plain"))
    assert swapped.rows[0].values[0] == pytest.approx((-gap, both.rows[1].values[0].margin))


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
    assert not page.select("#planted, script, [src], link, a:not([href^='#'])")
    assert [len(line["points"].split()) for line in page.select("polyline")] == [200, 2, 3, 0]
    (exported,) = page.select("#curves figure:last-child .mark:not(.hollow)")
    assert exported.text == "long: 50 at step 20"
    assert page.select("#differences .mark")
    assert page.select("#shots .mark")
    assert not page.select("#paper")
    capsys.readouterr()
    report.print_summary([tmp_path])
    printed = capsys.readouterr().out
    assert "\x1b" not in printed
    assert "Difference from diverged: no run shares a result" in printed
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
    assert [len(one.select("li")) for one in page_of(tmp_path).select(".legend")] == [6, 5]
    assert page_of(tmp_path / "run0").select("#curves .mark")


def test_a_study_in_a_bucket(tmp_path):
    folder = as_path(f"memory://{tmp_path.name}/study[1]")
    log(folder / "one", [1.0])
    write(folder / "one" / "results", plan(["mine"]))
    page = page_of(study(folder, {"name": "one"}, {"name": "two", "status": "pending"}))
    assert page.select("#curves .mark")
    assert page.select("#accuracy .mark")


def test_bad_studies_are_named(tmp_path, capsys):
    good, torn = (study(tmp_path / name, {"name": "one"}) for name in ("good", "torn"))
    (log(torn / "one", []) / "metrics.jsonl").write_text('{"step": 1, "lo')
    results = write(tmp_path / "results", plan(["mine"]))
    for arguments, words in (
        ([good, "--baseline", "ome"], "did you mean one?"),
        ([results, "--baseline", "one"], "is not a study"),
        ([results, good], "report on it alone"),
        ([torn], "metrics.jsonl is damaged"),
        ([study(tmp_path / "odd", {"name": 7})], "study.json is damaged"),
    ):
        assert main(["report", *map(str, arguments)]) == 1
        assert words in capsys.readouterr().err
    assert not list(tmp_path.rglob("*.html"))
