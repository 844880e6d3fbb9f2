import json
from dataclasses import replace
from random import Random

import numpy as np
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import f1_score

from fidicl_jax import InputError
from fidicl_jax.crosstask.heads import scores
from fidicl_jax.crosstask.heads.batch import HeadBatcher, total_loss
from fidicl_jax.crosstask.heads.classify import classify_file
from fidicl_jax.crosstask.heads.tasks import Head, HeadTable
from fidicl_jax.crosstask.heads.trained import TrainedHeads
from fidicl_jax.data import entailment
from fidicl_jax.data.examples import Example
from tests import stores

GIN = "runs/heads_smoke.gin"
WORDS = {"animal": ["dog", "cat", "horse", "hippopotamus"], "food": ["bread", "rice", "soup"]}
KINDS = {"sort": "classes", "pick": "choices", "tag": "tags", "infer": "nli"}
KINDS |= {"price": "regression", "topics": "multilabel"}


def made_up(kind, rng):
    """Input, target and choices."""
    names = list(WORDS)
    labels = rng.choices(names, k=4)
    words, filler = [rng.choice(WORDS[label]) for label in labels], rng.randrange(100, 200)
    if kind == "classes":
        return f"{words[0]} {filler}", labels[0], names
    if kind == "tags":
        return " ".join(words), " ".join(str(names.index(label)) for label in labels), names
    if kind == "regression":  # far from zero, where a head starts
        return f"{words[0]} {filler}", {"animal": "-1500.5", "food": "-500.5"}[labels[0]], []
    if kind == "multilabel":
        said = rng.choice(["dog", "the"]), rng.choice(["rice", "the"])
        numbers = " ".join(str(label) for label, word in enumerate(said) if word != "the")
        return f"{' '.join(said)} {filler}", numbers or "none", names
    if kind == "nli":
        said = labels[0]
        return (
            entailment.question(str(filler), said),
            entailment.VERDICTS[said == "food"],
            entailment.VERDICTS,
        )
    options = [rng.choice(WORDS["animal"]), *rng.sample(WORDS["food"], 2)]
    return str(filler), options[0], rng.sample(options, 3)


@pytest.fixture(scope="module", autouse=True)
def short_questions():
    """So small a model would take long to find the label in the real wording."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(entailment, "question", lambda text, label: f"{label} {text}")
        yield


@pytest.fixture(scope="module")
def export(fidicl, store, tmp_path_factory):
    rng, work = Random(0), tmp_path_factory.mktemp("heads")

    def example(kind, row):
        text, target, choices = made_up(kind, rng)
        ids, answer, *options = (tuple(store.tokenizer.encode(x)) for x in (text, target, *choices))
        gold = options.index(answer) if answer in options else None
        return Example(np.array(ids), answer, tuple(options), gold, row=row)

    for name, kind in KINDS.items():
        splits = {split: [example(kind, n) for n in range(60)] for split in ("train", "validation")}
        stores.add_task(store, name, splits)
        store.write(name, replace(store.select(name).tasks[0], template=kind))
    bind = [f"Episodes.mixtures={dict.fromkeys(KINDS, 1)}", f"Validation.tasks={list(KINDS)}"]
    bind += [
        "Training.steps=140",
        "Validation.every=140",
        "Episodes.count=5",
        "Validation.limit=16",
        "Optimizer.learning_rate=3e-2",
    ]
    assert fidicl("train", "--workdir", work, gin=GIN, bind=bind) == 0
    return work / "export"


def test_heads_with_one_set_of_labels_share_weights_but_not_biases():
    heads = [
        ("a", "classes", "xy"),
        ("b", "classes", "yx"),
        ("c", "tags", "xyz"),
        ("d", "choices", ""),
        ("e", "choices", ""),
        ("f", "multilabel", "xy"),
    ]
    table = HeadTable([Head(*one) for one in heads])
    assert table.weight_rows == dict(
        zip("abcdef", [[0, 1], [1, 0], [2, 3, 4], [5], [6], [7, 8]], strict=True)
    )
    assert [row for rows in table.bias_rows.values() for row in rows] == list(range(11))


def test_a_tagger_reads_each_words_first_token(checkpoint):
    tokenizer = checkpoint.tokenizer
    words = [tokenizer.encode(word) for word in ("hippopotamus", "🙂", "a", "dog")]
    example = Example(np.concatenate(words), tuple(tokenizer.encode("1 0 0 1")))
    build = HeadBatcher(HeadTable([Head("t", "tags", "xy")]), tokenizer, 64, 1)
    batch, _, decisions = build("t", [example, example], np.array([True, False]))
    read = [batch.rows.ids.ravel()[batch.token[one.candidates.start]] for one in decisions]
    assert read == [word[0] for word in words] * 2
    assert [one.gold for one in decisions] == [1, 0, 0, 1] * 2
    assert batch.rows.ids[batch.task == 0].tolist() == [tokenizer.mark]


def test_every_kind_of_head_learns(fidicl, export, capsys):
    found = json.loads((export.parent / "validation.jsonl").read_text())["tasks"]
    assert list(found) == list(KINDS)
    assert min(found.values()) > 0.8
    assert fidicl("heads", "--model", export, "--score", "--task", "tag", "--limit", 16) == 0
    assert "100.0%" in capsys.readouterr().out
    for task, columns in (("price", "pearson rmse rmse_of_mean"), ("topics", "micro_f1 macro_f1")):
        assert fidicl("heads", "--model", export, "--score", "--task", task, "--limit", 16) == 0
        assert f"kind {columns}" in " ".join(capsys.readouterr().out.split())


def test_numbers_and_label_sets_have_losses_of_their_own(checkpoint):
    table = HeadTable([Head("r", "regression", [], 10, 2), Head("m", "multilabel", "xyz")])
    build, encode = HeadBatcher(table, checkpoint.tokenizer, 64, 1), checkpoint.tokenizer.encode

    def loss(task, target):
        example = Example(np.array([100]), tuple(encode(target)))
        batch, *_ = build(task, [example], np.array([True]))
        return total_loss(batch, np.ones_like(batch.target))

    assert loss("r", "4.0") == pytest.approx((1 - -3) ** 2 / 2)
    assert loss("m", "0 2") == pytest.approx(2 * np.log1p(1 / np.e) + np.log1p(np.e))
    assert loss("m", "none") == pytest.approx(3 * np.log1p(np.e))


def test_scores_match_their_definitions():
    predicted, gold = np.random.default_rng(0).random((2, 30, 4)) < [0.2, 0.5, 0.8, 0]
    found = scores.of_label_sets(predicted, gold)
    for mean in ("micro", "macro"):
        expected = f1_score(gold[:, :3], predicted[:, :3], average=mean)
        assert found[f"{mean}_f1"] == pytest.approx(expected)
    numbers = np.array([1.0, 3.0])
    expected = {"pearson": -1, "rmse": 2, "rmse_of_mean": 1}
    assert scores.of_numbers(numbers[::-1], numbers) == pytest.approx(expected)
    assert scores.of_numbers(np.zeros(2), numbers)["pearson"] == 0


def test_a_regression_head_answers_in_its_tasks_units(fidicl, export, tmp_path, capsys):
    (tmp_path / "in.csv").write_text("text\nrice 101\ndog 101\n")
    flags = "--model", export, "--task", "price", "--queries", tmp_path / "in.csv"
    assert fidicl("heads", *flags, "--output", tmp_path / "out.parquet") == 0
    table = pq.read_table(tmp_path / "out.parquet").to_pydict()
    assert table == {
        "text": ["rice 101", "dog 101"],
        "prediction": pytest.approx([-500, -1500], abs=200),
    }
    assert fidicl("heads", *flags) == 0
    assert float(capsys.readouterr().out.split()[2]) == pytest.approx(table["prediction"][0], 1e-5)


@pytest.mark.parametrize(
    ("flags", "row", "expected"),
    [
        ("--task sort", {"text": "rice 101"}, "food"),
        ("--task pick", {"text": "101", "choices": ["soup", "cat", "rice"]}, "cat"),
        (
            "--task tag",
            {"text": "soup hippopotamus dog rice"},
            ["food", "animal", "animal", "food"],
        ),
        ("--task topics", {"text": "dog rice 101"}, ["animal", "food"]),
        ("--task topics", {"text": "the the 101"}, []),
        ("--labels food,animal", {"text": "101"}, "animal"),
    ],
)
def test_a_head_loads_by_name(fidicl, export, tmp_path, flags, row, expected):
    (tmp_path / "in.jsonl").write_text(f'{json.dumps(row)}\n{{"text": ""}}\n')
    files = "--queries", tmp_path / "in.jsonl", "--output", tmp_path / "out.jsonl"
    assert fidicl("heads", "--model", export, *flags.split(), *files) == 0
    rows = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert [one["prediction"] for one in rows] == [expected, None]


def test_an_interrupted_file_resumes(export, tmp_path, monkeypatch):
    queries, output = tmp_path / "in.csv", tmp_path / "out.jsonl"
    words = ["rice", "dog"] * 20
    queries.write_text("text\n" + "".join(f"{word} 101\n" for word in words))
    decide, seen = TrainedHeads.decide, []

    def interrupted_once(*arguments):
        for decisions in decide(*arguments):
            seen.append(decisions)
            if len(seen) == 25:
                raise KeyboardInterrupt
            yield decisions

    monkeypatch.setattr(TrainedHeads, "decide", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        classify_file(str(export), queries, output, task="sort")
    assert not output.exists()
    classify_file(str(export), queries, output, task="sort")
    assert len(seen) == len(words) + 1
    rows = map(json.loads, output.read_text().splitlines())
    assert [row["prediction"] for row in rows] == ["food", "animal"] * 20
    with pytest.raises(InputError, match="named twice"):
        classify_file(str(export), queries, queries, task="sort")


def test_without_an_output_the_rows_are_printed(fidicl, export, tmp_path, capsys):
    (tmp_path / "in.jsonl").write_text('{"text": "soup dog rice cat"}\n{"text": ""}\n')
    flags = "--model", export, "--task", "tag", "--queries", tmp_path / "in.jsonl"
    assert fidicl("heads", *flags) == 0
    assert capsys.readouterr().out.split()[4:] == ["food", "animal"] * 2


def test_refusals(fidicl, export, tmp_path, capsys):
    assert fidicl("heads", "--model", export, "--task", "sorts") == 1
    assert "did you mean sort" in capsys.readouterr().err
    prompted = ['Episodes.mixtures={"same": 1}', "Validation.tasks=[]"]
    assert fidicl("train", "--workdir", tmp_path, gin=GIN, bind=prompted) == 1
    assert "same is a prompted task" in capsys.readouterr().err
