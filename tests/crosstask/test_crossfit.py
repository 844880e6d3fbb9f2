import csv
import json
from collections import Counter

import numpy as np
import pytest

from fidicl_jax import InputError
from fidicl_jax.cli.main import main
from fidicl_jax.crosstask.crossfit.partition import PARTITIONS, PARTS, TASKS, Partition
from fidicl_jax.crosstask.crossfit.upstream import CrossFit
from fidicl_jax.data.episodes import Sampler
from fidicl_jax.data.examples import Example
from fidicl_jax.data.few_shot import samples
from fidicl_jax.data.metrics import measure
from fidicl_jax.results.gains import Comparison
from tests import stores

TWO = ['Partition.train=["same", "opposite"]', 'Partition.test=["new"]']


@pytest.mark.parametrize(
    ("metric", "answers", "golds", "expected"),
    [
        ("accuracy", ["Yes ", "no."], ["yes", "no"], 0.5),
        ("exact-match", ["The Cat!", "a dog"], ["cat", "dogs"], 0.5),
        ("token-f1", ["the black cat sat", ""], ["a cat", "dog"], 0.25),
        ("rouge-l", ["one two three four"], ["one three"], 2 / 3),
        ("macro-f1", list("aaab"), list("aabb"), (0.8 + 2 / 3) / 2),
        ("matthews", list("aaab"), list("aabb"), 3**-0.5),
        ("matthews", list("aaaa"), list("aabb"), 0),
        ("pearson", ["3 stars", "2.0", "none"], ["1", "2", "4"], -1),
        ("pearson", ["1", "1"], ["1", "2"], 0),
    ],
)
def test_metrics(metric, answers, golds, expected):
    assert measure(metric, answers, golds) == pytest.approx(expected)


def test_samples_follow_numpys_legacy_shuffle(store):
    free = [Example(np.array([9]), (n + 9,), row=n) for n in range(70)]
    stores.add_task(store, "free", {"train": free})
    for name, size, classes in (("same", 80, 2), ("free", 70, 1)):
        (task,), order = store.select(name).tasks, list(range(size))
        np.random.RandomState(13).shuffle(order)
        groups, each = (
            [[n for n in order if n % classes == c] for c in range(classes)],
            32 // classes,
        )
        (sample,) = samples(name, store.open(task, "train"), store.tokenizer, [13])
        assert {*sample.train} == {n for group in groups for n in group[:each]}
        assert {*sample.dev} == {n for group in groups for n in group[each : 2 * each]}


@pytest.mark.parametrize(("method", "shots"), [("maml", 16), ("reptile", 48), ("multi-task", 0)])
def test_episodes_keep_to_their_sample(store, method, shots):
    settings = CrossFit(method=method, seeds=[21], inner_steps=4)
    sampler = Sampler(
        store, "same", shots=settings.shots(16), queries=16, seed=0, few_shot=settings.few_shot
    )
    (sample,) = samples("same", store.open(sampler.tasks[0], "train"), store.tokenizer, [21])
    episode = sampler.episode(3)
    supports, queries = ({row.row for row in rows} for rows in (episode.supports, episode.queries))
    assert (len(supports), len(queries), supports & queries) == (shots, 16, set())
    assert supports | queries <= {*sample.pooled}
    assert (supports <= {*sample.train} and queries <= {*sample.dev}) == (method == "maml")


def test_the_published_lists():
    assert (len(TASKS), len(PARTITIONS)) == (160, 8)
    assert [len(Partition(name="random").names(part)) for part in PARTS] == [120, 20, 20]
    assert len(Partition(name="train_non_nli_test_nli").names("test")) == 8
    assert max(Counter(one.task for one in TASKS.values() if one.task).values()) == 1


def test_a_random_partition_keeps_a_data_set_together(store):
    for seed in range(6):
        partition = Partition(pool=["same", "twin", "opposite", "new"], shares=[1, 1, 1], seed=seed)
        parts = [sorted(one.name for one in partition.members(store, part)) for part in PARTS]
        assert sorted(parts) == [["new"], ["opposite"], ["same", "twin"]]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (
            {"train": ["same"], "test": ["same"]},
            "the task same is in both Partition.train and .test",
        ),
        ({"train": ["same"], "test": ["twin"]}, "the data set same is in both"),
        ({"train": ["sane"]}, "did you mean same"),
        ({"train": ["spider"]}, "no train task that is registered"),
        ({"name": "randon"}, "did you mean random"),
        ({"name": "random", "test": ["new"]}, "give one of"),
        ({"train": ["same"], "metrics": {"same": "bleu"}}, "unknown metric"),
    ],
)
def test_bad_partitions(store, settings, cause):
    with pytest.raises(InputError, match=cause):
        Partition(**settings).members(store, "train")


def test_undefined_gains_are_reported_and_left_out(tmp_path, capsys):
    scores = {"a": (0.5, 0.6), "b": (0.2, 0.1), "<i>": (0.0, 0.3), "d": (-0.1, 0.1)}
    results = [
        {"method": method, "task": task, "seed": 13, "test": score}
        for task, pair in scores.items()
        for method, score in zip(("direct", "maml"), pair, strict=True)
    ]
    results.append({"method": "maml", "task": "a", "seed": 21, "test": 1.0})  # which direct lacks
    methods = {name: {"model": name, "fusion": None} for name in ("direct", "maml")}
    found = Comparison({}, methods, {task: {"metric": "matthews"} for task in scores}, [], results)
    assert found.merge_into(tmp_path).average_gain("maml") == (pytest.approx(-0.15), 2)
    assert main(["report", str(tmp_path)]) == 0
    assert "zero or less on <i>, d" in capsys.readouterr().out
    page = (tmp_path / "report.html").read_text()
    assert "-15.0% over 2 tasks" in page
    assert "<i>" not in page


@pytest.mark.parametrize("steps", [2, pytest.param(120, marks=pytest.mark.slow)])
def test_upstream_then_downstream(fidicl, tmp_path, capsys, steps):
    gin, work, out = "runs/crossfit_smoke.gin", tmp_path / "work", tmp_path / "out"
    reptile = [*TWO, 'CrossFit.method="reptile"', "CrossFit.inner_steps=2", "Training.steps=6"]
    assert fidicl("train", "--workdir", work, gin=gin, bind=reptile) == 0
    losses = [
        json.loads(line)["loss"] for line in (work / "metrics.jsonl").read_text().splitlines()
    ]
    assert losses[-1] < losses[0] < 13
    assert (
        fidicl("train", "--workdir", work, gin=gin, bind=[*reptile, "CrossFit.inner_rate=1"]) == 1
    )
    assert "CrossFit.inner_rate was" in capsys.readouterr().err

    model = work / "export"
    grid = [
        *TWO,
        "Downstream.rates=[0, 0.03]",
        f"Downstream.steps={steps}",
        "Downstream.check_every=100",
    ]
    grid += ["Downstream.beams=1", "Downstream.max_new_tokens=2"]
    flags = "--model", model, "--in-context", f"fid={model}", "--output", out
    assert fidicl("crossfit", *flags, gin=gin, bind=grid) == 0
    direct, fused = csv.DictReader((out / "crossfit.csv").read_text().splitlines())
    assert (direct["metric"], direct["batch"]) == ("macro-f1", "4")
    if steps > 100:  # enough to learn the task
        assert (direct["rate"], direct["test"]) == ("0.03", "1")
    assert (fused["method"], fused["rate"]) == ("fid", "")
    assert "fid (in context)" in capsys.readouterr().out
    before = (out / "crossfit.json").read_text()
    assert fidicl("crossfit", *flags, gin=gin, bind=grid) == 0
    assert fidicl("crossfit", *flags, "--limit", 3, gin=gin, bind=grid) == 1
    assert "holds another run (limit was" in capsys.readouterr().err
    assert (out / "crossfit.json").read_text() == before


def test_test_rows_stay_out_of_the_samples_when_there_is_no_validation_split(store):
    stores.add_task(store, "train_only", {"train": stores.examples(400)})
    (member,) = Partition(test=["train_only"]).members(store, "test")
    drawn = samples("", store.open(member.task, "train"), store.tokenizer, [13, 7])
    taken = {row for sample in drawn for row in sample.pooled}
    assert {row.row for row in member.test_rows(store, None, [13, 7])} == {*range(400)} - taken


@pytest.mark.parametrize("name", PARTITIONS)
def test_no_published_task_is_on_both_sides(name):
    partition = Partition(name=name)
    assert not {*partition.names("train")} & {*partition.names("dev"), *partition.names("test")}
