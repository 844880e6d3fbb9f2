"""What `fidicl bench` counts and writes. Nothing here depends on how long anything takes."""

import json
from xml.etree import ElementTree

import jax
import numpy as np
import pytest

from fidicl_jax.bench.cost import scoring_flops
from fidicl_jax.bench.rounds import Trial, alternate
from fidicl_jax.bench.scoring import break_even, relative_time
from fidicl_jax.bench.workload import Workload
from fidicl_jax.cli.main import main
from fidicl_jax.fusion.layout import Arrangement, Layout
from fidicl_jax.fusion.methods import METHODS
from fidicl_jax.fusion.packing import Packer
from fidicl_jax.fusion.planner import Planner
from fidicl_jax.model import runtime, sharding
from tests.fusion.test_planning import BASE

RTE = Workload.random()


def arranged(method, shots):
    return Arrangement(METHODS[method], Layout.named("paper", RTE.tokenizer), RTE.shots(shots))


def test_the_stand_in_has_the_real_markers_lengths(checkpoint):
    real, made = (Layout.named("paper", one) for one in (checkpoint.tokenizer, RTE.tokenizer))
    assert (len(real.input_marker), len(real.output_marker)) == (
        len(made.input_marker),
        len(made.output_marker),
    )


def test_needed_flops():
    fid, zero_shot, concat = (
        scoring_flops(BASE, arranged(name, 16), RTE.queries) / 277
        for name in ("fid", "zero-shot", "concat")
    )
    assert fid == pytest.approx(16e9, rel=0.03)
    # Five nodes read each cached token's key and value in twelve layers, and MARK is a token more.
    cached = sum(map(len, arranged("fid", 16).cached[0]))
    assert fid - zero_shot == pytest.approx(5 * cached * 12 * 4 * 768 + 175e6, rel=0.02)
    assert concat > 20 * fid


def test_the_papers_own_figures():
    zero_shot = {"queries_per_second": 46.2}
    fid = {"setup_seconds": 0.2, "queries_per_second": 24.0}
    tuned = {"setup_seconds": 151.2, **zero_shot}
    assert [round(relative_time(row, zero_shot, 277), 1) for row in (fid, tuned)] == [2.0, 26.2]
    assert break_even(fid, tuned) == pytest.approx(7542, abs=1)
    assert break_even(fid | zero_shot, tuned) is None


@pytest.mark.parametrize("count", [3, 48, 277, 600])
def test_a_sample_keeps_the_lengths(count):
    sample = [len(query.input) for query in RTE.sample(count)]
    assert len(sample) == count
    assert np.median(sample) == pytest.approx(63, abs=2)


def test_rte_packs_tightly():
    planner = Planner.for_mesh(BASE, sharding.make_mesh(jax.devices()[:1]))
    packer = Packer([query.input for query in RTE.queries])
    tokens = packer.waiting_tokens
    assert tokens / sum(rows.ids.size for rows in planner.encoder_batches(packer)) > 0.95


def test_trials_alternate_and_the_first_round_is_not_counted():
    rates = iter([1000, 1000, 2, 10, 8, 30, 4, 20])
    trials = [Trial({"name": name}, lambda: {"flops_per_second": next(rates)}) for name in "ab"]
    rows = alternate(trials, 3, lambda: runtime.Ceiling(40, 20))
    assert [(row["name"], row["share_of_ceiling"]) for row in rows] == [("a", 0.1), ("b", 0.5)]


def test_the_command_needs_no_download(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", None)
    flags = "--shape tiny --fusion fid --shots 16 --queries 2 --rounds 1 --dtype float32"
    small = ["--gin.Episodes.shots=2", "--gin.Episodes.queries=2"]
    assert (
        main(
            [
                "bench",
                *flags.split(),
                *small,
                "--parts",
                "speed,latency,training,kernels",
                "--output",
                str(tmp_path),
            ]
        )
        == 0
    )
    record = json.loads((tmp_path / "bench.json").read_text())
    assert record["format_version"] == 1
    assert [(row["fusion"], row["shots"]) for row in record["speed"]] == [
        ("zero-shot", 0),
        ("fid", 16),
    ]
    assert all(row["p99_seconds"] >= row["median_seconds"] for row in record["latency"])
    assert [row["fusion"] for row in record["latency"] + record["training"]] == ["fid", "fid"]
    texts = ElementTree.parse(tmp_path / "bench.svg").findall(".//{*}text")
    assert {"fid", "16"} <= {one.text for one in texts}
    assert "Only plain attention" in capsys.readouterr().out
    assert main(["bench", *flags.split(), "--parts", "kernels", "--output", str(tmp_path)]) == 0
    assert [path.name for path in tmp_path.glob("[!.]*")] == ["bench.json"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--model x", "not both"),
        ("--fusion fiid", "did you mean fid"),
        ("--parts sped", "did you mean speed"),
        ("--shots 0", "from 1 to"),
        ("--template x", "needs --task"),
        ("--dtype int8 --parts training", "no gradients"),
        ("--dtype float16", "overflow"),
    ],
)
def test_bad_flags(capsys, flags, cause):
    assert main(["bench", "--shape", "tiny", *flags.split()]) == 1
    assert cause in capsys.readouterr().err
