"""Regression and multi-label annotations: users' own and the library's."""

import json
from random import Random

import datasets
import pytest
import seqio
import tasksource
from tasksource.metadata.eurovoc import EUROVOC

from fidicl_jax.errors import InputError
from fidicl_jax.tasks.annotated import own_source
from fidicl_jax.tasks.hub import Pins
from fidicl_jax.tasks.recasts import Schema, list_labels

LINE = {"type": "Classification", "sentence1": "text", "labels": "labels"}


@pytest.fixture
def make(tmp_path):
    def make(recast, labels, annotation=LINE):
        path = tmp_path / "rows.jsonl"
        path.write_text("\n".join(json.dumps({"text": "x", "labels": cell}) for cell in labels))
        return own_source("mine", annotation, files={"train": path}, recast=recast)

    return make


def rendered(source):
    return [texts[0] if texts else None for _, texts in source.texts("train")]


def targets(source):
    return [text and text.target for text in rendered(source)]


@pytest.mark.parametrize(
    "labels", [[None, -1, 4, -0.01, 2.345], ["", "-1", " 4", "-1e-2", "2.345"]]
)
def test_a_number_is_rounded_for_an_instruction_and_exact_for_a_head(make, labels):
    source = make("number", labels)
    assert targets(source) == [None, "-1.0", "4.0", "0.0", "2.3"]
    ask = "Answer with a number from -1.0 to 4.0, and nothing else."
    assert (rendered(source)[1], source.metrics) == ((f"{ask}\nx", "-1.0", ()), ("pearson",))
    assert targets(make("regression", labels)) == [None, "-1.0", "4.0", "-0.01", "2.345"]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [([1990, 2021], ["1990", "2021"]), ([0, 0.00123], ["0.00000", "0.00123"])],
)
def test_rounding_follows_the_range(make, labels, expected):
    assert targets(make("number", labels)) == expected


def test_a_mean_rating_is_a_number_and_a_share_of_votes_a_class(make):
    rating = tasksource.SoftLabeling("text", kind="noul", aggregation="mean", regression=True)
    assert targets(make("instruction", [0.0, 0.9], rating)) == ["0.00", "0.90"]
    votes = LINE | {"type": "SoftLabeling", "kind": "noul", "hard": 0.8, "options": ["no", "yes"]}
    assert targets(make("instruction", [0.0, 0.5, 0.9], votes)) == ["no", "yes"]


@pytest.mark.parametrize(
    ("labels", "more"),
    [
        ([None, ["tea", "milk"], [], ["tea"]], {}),
        ([None, "tea; milk", "", '["tea"]'], {}),
        (["-1", "['tea' 'milk']", "[]", "['TEA']"], {}),  # as pandas writes arrays and lists
        ([[-1], [7, 3], [], [7]], {"label_values": {3: "milk", 7: "tea"}}),
        (
            [None, "tea milk", "", "tea"],
            {"labels": lambda row: row["labels"] and row["labels"].split()},
        ),
    ],
)
def test_several_labels_are_listed_in_one_order(make, labels, more):
    source = make("list", labels, LINE | more)
    assert targets(source) == [None, "milk; tea", "none", "tea"]
    assert rendered(source)[2].input.endswith('A label is "milk" or "tea".\nx')
    heads = rendered(make("multilabel", labels, LINE | more))
    assert heads == [None, *(("x", target, ["milk", "tea"]) for target in ("0 1", "none", "1"))]


def test_a_built_in_list_offers_its_labels_among_ten():
    schema, row = (
        Schema([f"L{i}" for i in range(30)], offered=4),
        {"sentence1": "x", "labels": [29, 3]},
    )
    (text,) = list_labels(row, schema, Random(0))
    assert (text.target, text.input.count('"L'), text.choices) == ("L3; L29", 10, ())
    assert '"L3"' in text.input and '"L29"' in text.input


@pytest.mark.parametrize(
    ("recast", "labels", "more", "message"),
    [
        ("instruction", [0.5], {}, 'the recasts "number" and "list"'),
        ("numbers", [0.5], {}, "did you mean number"),
        ("number", ["high"], {}, "the label 'high' is not a finite number"),
        ("number", ["inf"], {}, "not a finite number"),
        ("number", [""], {}, "every label is hidden"),
        ("number", [1], {"labels": "score"}, "unknown column for `labels` .score."),
        ("number", [1], {"label_values": {1: "one"}}, "a regression task has none"),
        ("number", [1], {"type": "SoftLabeling"}, "needs `hard` or `regression=True`"),
        ("number", [1], {"type": "SoftLabeling", "kind": "odd"}, "annotation is wrong: kind"),
        ("list", [[1, 2]], {}, "the lists hold no names"),
        ("list", [0.5], {}, "not a list of labels"),
        ("list", ["[a, b"], {}, "labels must be like a,b"),
        ("list", [[2]], {"label_values": {1: "a"}}, "'2' has no name"),
        ("list", [[0, 1, 0]], {"label_values": dict(enumerate("abc"))}, "a flag for each class"),
    ],
)
def test_bad_labels_are_named(make, recast, labels, more, message):
    with pytest.raises(InputError, match=message):
        rendered(make(recast, labels, LINE | more))


def test_the_librarys_annotations_read_the_hub(hub):
    def upload(repo, config, rows):
        hub.upload(repo, config, train=rows.data.table, validation=rows.data.table)

    def library(name):
        return seqio.TaskRegistry.get(f"tasksource_{name}").source

    pairs = {"sentence1": ["a", "b"], "sentence2": ["c", "d"], "label": [0.0, 4.75]}
    upload("nyu-mll/glue", "stsb", datasets.Dataset.from_dict(pairs))
    codes = list(EUROVOC)[:3]
    laws = datasets.Dataset.from_dict({"text": ["a", "b"], "labels": [[2, 0], []]})
    laws = laws.cast_column("labels", datasets.List(datasets.ClassLabel(names=codes)))
    upload("coastalcph/lex_glue", "eurlex", laws)
    with Pins().in_use():
        assert targets(library("glue_stsb")) == ["0.0", "4.8"]
        assert "How similar" in rendered(library("glue_stsb"))[0].input
        assert rendered(library("glue_stsb_regression"))[1] == ("text_A: b\ntext_B: d", "4.75", ())
        names = [EUROVOC[code] for code in codes]
        assert targets(library("lex_glue_eurlex")) == [f"{names[0]}; {names[2]}", "none"]
        assert rendered(library("lex_glue_eurlex_multilabel"))[0] == ("a", "0 2", names)
