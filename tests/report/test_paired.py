"""Differences from a baseline, in the terminal, on the page and in Python."""

from statistics import fmean

import pytest

import fidicl_jax as fi
from fidicl_jax.results.folder import ResultFolder
from tests.report.folders import page_of, plan, study, suite_mean, write


def mean_of(path, fusion, shots=16):
    results = ResultFolder(path).results()
    return 100 * suite_mean([r for r in results if r.cell[2:4] == (fusion, shots)], ["a", "b"])


def test_the_terminal_the_page_and_python_agree(tmp_path, capsys):
    plans = [plan("ab", fusion, shots) for fusion in ("fid", "concat") for shots in (16, 2)]
    write(
        tmp_path, *plans, plan("ab", "zero-shot", 0), rows=40, seeds=range(5), skill={"concat": 1.5}
    )
    found = fi.compare(tmp_path, "fid").to_pylist()
    means = {(r["fusion"], r["shots"], r["baseline"]): r for r in found if r["is_mean"]}
    assert means.keys() == {
        ("zero-shot", 0, "fid, 16 shots"),
        ("concat", 16, "fid, 16 shots"),
        ("fid", 2, "fid, 16 shots"),
        ("concat", 2, "fid, 2 shots"),
    }
    gap = mean_of(tmp_path, "concat") - mean_of(tmp_path, "fid")
    assert means["concat", 16, "fid, 16 shots"]["difference"] == pytest.approx(gap)
    page, printed = page_of(tmp_path, "--baseline", "fid"), capsys.readouterr().out
    assert len(found) == len(page.select("#differences td")) == 12
    for row in found:
        words = f"{row['difference']:+z.1f} ±{row['high'] - row['difference']:.1f}"
        assert words in printed
        assert words in page.select_one("#differences").text
    assert page.select_one(".lead").text in printed
    assert "from concat, 16 shots. Its lead" in printed
    assert "is more than noise" in printed


def test_a_lead_that_rests_on_other_seeds_is_not_claimed(tmp_path):
    write(tmp_path, plan("ab"), seeds=range(3, 9), skill={"fid": 4}, rows=99)
    write(tmp_path, plan("ab"), plan("ab", "concat"), seeds=range(3), skill={"concat": 1}, rows=99)
    assert "is reversed on the results that both have" in page_of(tmp_path).select_one(".lead").text


def test_folders_meet_on_a_metric_that_both_have(tmp_path):
    new, old = write(tmp_path / "new", plan("a"), f1="a"), write(tmp_path / "old", plan("a"))
    assert fi.compare([new, old], "2")["metric"].to_pylist() == ["accuracy"]
    with pytest.warns(fi.FidiclWarning, match=r"\[2\] flan-t5-small is left out"):
        fi.write_report([new, old], metric="macro-f1")


def test_splits_have_tables_of_their_own(tmp_path):
    first = write(tmp_path / "first", plan("a"))
    second = write(tmp_path / "second", plan("a"), identity={"split": "test"})
    text = fi.write_report([first, second], tmp_path / "table.tex").read_text()
    assert text.count("toprule") == 2 and "(test split)" in text and "mathbf" not in text


def test_a_baseline_among_perturbed_results(tmp_path):
    write(tmp_path, plan("a", "fid", 4, "no_label"), plan("a", "concat", 4, "no_label"))
    assert fi.compare(tmp_path, "fid")["baseline"].to_pylist() == ["fid, 4 shots, no_label"]


def test_the_default_baseline_is_the_best_method(tmp_path):
    write(tmp_path, plan("ab"), plan("ab", "concat"))
    assert fi.compare(tmp_path)["difference"][0].as_py() < 0
    assert "is within the noise" in page_of(tmp_path).select_one(".lead").text


@pytest.mark.parametrize(
    ("name", "baseline"),
    [("fid", "[1] fid"), ("2", "[2] concat"), ("new", "[2] concat"), ("new:fid", "[2] fid")],
)
def test_a_baseline_among_folders(tmp_path, name, baseline):
    old = write(tmp_path / "old", plan("ab"))
    new = write(tmp_path / "new", plan("ab"), plan("ab", "concat"), luck=1)
    assert set(fi.compare([old, new], name)["baseline"].to_pylist()) == {f"{baseline}, 16 shots"}


@pytest.mark.parametrize(
    ("other", "why"),
    [
        ({"identity": {"split": "test"}}, "the test split and the validation split"),
        ({"identity": {"limit": 5}}, "--limit was 5 and not set"),
        ({"query_rows": {"a": 30}}, "30 and 12 rows"),
        ({"text": "changed", "data_hashes": {"0-0": "y"}}, "differ in text or labels"),
        ({"text": None, "data_hashes": {"0-0": "y"}}, "their data or their tokenizers differ"),
        ({"own": ["three"]}, "share no template"),
    ],
)
def test_folders_with_different_queries_are_not_paired(tmp_path, capsys, other, why):
    usual = {"text": "same", "query_rows": {"a": 12}, "data_hashes": {"0-0": "x"}}
    first = write(tmp_path / "first", plan("a"), **usual)
    second = write(tmp_path / "second", plan("a"), **usual | other)
    with pytest.raises(fi.InputError, match=f"not paired on a: .*{why}"):
        fi.compare([first, second], "fid")
    section = page_of(first, str(second), "--baseline", "fid").select_one("#differences")
    assert why in section.text and why in capsys.readouterr().out
    assert not section.select("table")


def test_the_same_queries_pair_whatever_the_tokenizer_or_a_limit_above_them(tmp_path):
    usual = {"text": "same", "query_rows": {"a": 12}}
    first = write(tmp_path / "first", plan("a"), data_hashes={"0-0": "x"}, **usual)
    other = {"data_hashes": {"0-0": "y"}, "identity": {"limit": 50}}
    second = write(tmp_path / "second", plan("a"), **usual | other)
    assert fi.compare([first, second], "fid")["difference"].to_pylist() == [0]


def test_each_run_meets_the_baselines_own_method_on_what_both_have(tmp_path):
    write(tmp_path / "same/results", plan("a", "ensemble"), drop=lambda cell: cell.seed == 1)
    write(tmp_path / "best/results", plan("ab", "ensemble"), plan("ab", "concat"))
    write(tmp_path / "plain/results", plan("ba", "zero-shot", 0))
    study(
        tmp_path,
        {"name": "same"},
        {"name": "trained", "settings": {"Episodes.fusion": "ensemble"}},
        {"name": "best", "selected": "trained", "settings": {"Evaluation.fusion": ["auto"]}},
        {"name": "plain"},
        baseline="best",
    )

    def rows(*baseline):
        found = fi.compare(tmp_path, *baseline).to_pylist()
        return {(row["model"], row["fusion"], row["task"]): row for row in found}

    assert {row["baseline"] for row in rows().values()} == {"best: ensemble, 16 shots"}
    assert rows()["same", "ensemble", "a"]["difference"] == 0
    gap = mean_of(tmp_path / "plain/results", "zero-shot", 0)
    gap -= mean_of(tmp_path / "best/results", "ensemble")
    there, back = (
        rows()["plain", "zero-shot", "mean of 2"],
        rows("plain")["best", "ensemble", "mean of 2"],
    )
    assert there["difference"] == pytest.approx(gap)
    assert (back["low"], back["high"]) == pytest.approx((-there["high"], -there["low"]))


def test_a_mean_over_a_grids_seeds(tmp_path, capsys):
    runs = []
    for rate in ("0.1", "0.2"):
        for seed in range(3):
            skill = {"fid": seed * (rate == "0.2")}
            write(tmp_path / f"lr-{rate}-{seed}/results", plan("ab"), luck=len(runs), skill=skill)
            settings = {"Optimizer.learning_rate": rate, "Training.seed": seed}
            runs.append({"name": f"lr-{rate}-{seed}", "settings": settings})
    study(tmp_path, *runs, baseline="lr-0.1-0")
    row = fi.compare(tmp_path, mean_over="Training.seed").to_pylist()[0]
    assert (row["model"], row["baseline"]) == ("lr-0.2 (mean of 3 runs)", "lr-0.1: fid, 16 shots")
    means = [mean_of(tmp_path / run["name"] / "results", "fid") for run in runs]
    assert row["difference"] == pytest.approx(fmean(means[3:]) - fmean(means[:3]))
    # Its runs differ widely, so three of them do not show that it is better.
    assert row["low"] < 0 < fi.compare(tmp_path).to_pylist()[-3]["low"]
    page = page_of(tmp_path, "--mean-over", "Training.seed", "--baseline", "lr-0.2")
    assert page.select_one("#accuracy td").text.startswith(f"{fmean(means[:3]):.1f} ±")
    assert "Difference from lr-0.2: fid" in capsys.readouterr().out
    with pytest.raises(fi.InputError, match=r"did you mean Training\.seed"):
        fi.compare(tmp_path, mean_over="Training.sed")
    study(tmp_path, *runs[1:])
    row = fi.compare(tmp_path, "lr-0.1", mean_over="Training.seed").to_pylist()[0]
    assert row["difference"] == pytest.approx(fmean(means[3:]) - fmean(means[1:3]))
    study(tmp_path, runs[0], runs[4])
    with pytest.raises(fi.InputError, match=r"no two runs .* differ only in Training\.seed"):
        fi.compare(tmp_path, mean_over="Training.seed")
