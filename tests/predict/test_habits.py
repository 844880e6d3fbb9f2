"""The classifier among the habits of Python's users: frames, set_params, pickles and forks."""

import multiprocessing
import pickle
import shutil
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.metrics import accuracy_score

from fidicl_jax import FewShotClassifier, FidiclWarning, InputError, load_checkpoint
from tests.predict.test_classifier import LABELS, QUERIES, TEXTS, fitted

pytestmark = pytest.mark.filterwarnings("ignore::fidicl_jax.FidiclWarning")


@pytest.fixture(scope="module")
def expected(tiny_folder):
    return fitted(tiny_folder).predict_proba(QUERIES)


@pytest.fixture
def classifier(tiny_folder):
    return fitted(tiny_folder)


@pytest.mark.parametrize(
    "column",
    [
        pl.Series,
        lambda values: pl.DataFrame({"any name": values}),
        lambda values: pl.Series([[value] for value in values]),
        lambda values: pd.DataFrame(values),
        lambda values: pa.table({"any name": values}),
        lambda values: [(value,) for value in values],
    ],
)
def test_any_single_column_is_the_texts_or_the_labels(classifier, expected, column):
    classifier.fit(column(TEXTS), column(LABELS))
    np.testing.assert_array_equal(classifier.predict_proba(column(QUERIES)), expected)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_frames_of_several_columns(tiny_folder, frame):
    texts = frame({"id": range(6), "Text": TEXTS})
    flags = {"y": [1, 1, 1, 0, 0, 0], "x": [0, 0, 1, 1, 1, 0]}
    classifier = FewShotClassifier(tiny_folder, dtype="float32", multi_label=True)
    assert classifier.fit(texts, frame(flags)).classes_.tolist() == ["y", "x"]
    assert classifier.predict(texts).T.tolist() == list(flags.values())
    lists = frame({"tags": [["y"], ["y"], ["y", "x"], ["x"], ["x"], []]})
    assert classifier.score(texts, lists) == 1


@pytest.mark.parametrize(
    ("texts", "labels", "cause"),
    [
        (None, LABELS, "list of texts, not None"),
        (TEXTS, None, "list of labels, not None"),
        (5, LABELS, "list of texts, not 5"),
        (np.array("a"), LABELS, "list of texts"),
        (pl.LazyFrame({"text": TEXTS}), LABELS, "collect"),
        ([{"text": ["a", "b"]}], ["a"], "shot 1: the text is a list"),
        (TEXTS, [None] * 6, "no row with a label"),
    ],
)
@pytest.mark.parametrize("several", [False, True])
def test_what_is_no_list_of_rows_gets_a_clear_error(texts, labels, cause, several):
    with pytest.raises(InputError, match=f"{cause}|two or more labels" if several else cause):
        FewShotClassifier("./absent", multi_label=several).fit(texts, labels)


def test_unlabelled_rows_are_left_out_and_keep_their_numbers(classifier, expected, tmp_path):
    texts, labels = ["x", "y", *TEXTS, "z"], pd.Series([None, np.nan, *LABELS, " "])
    with pytest.warns(FidiclWarning, match="3 of 9 rows of the training set have no label"):
        classifier.fit(texts, labels).save(tmp_path)
    np.testing.assert_array_equal(classifier.predict_proba(QUERIES), expected)
    assert classifier.score(texts, labels) == 1
    loaded = FewShotClassifier.load(tmp_path, dtype="float32")
    loaded.partial_fit(["w", "Lovely"], [None, "good"])
    shots = [s for which in (False, True) for s in loaded.explain(QUERIES, 7, runner_up=which)[0]]
    numbered = {**dict(enumerate(TEXTS, 3)), 10: "Lovely"}
    assert {shot["shot"]: shot["text"] for shot in shots} == numbered


def test_suspects_and_explanations_number_shots_alike(classifier):
    texts = ["x", *(f"{word} {word} {word} {n}" for word in ("apple", "train") for n in range(9))]
    classifier.fit(texts, [None, "b", *"a" * 8, *"b" * 9])
    assert classifier.self_check_.suspects[0].shot == 2
    (shots,) = classifier.explain([texts[1]], 18)
    assert next(shot["shot"] for shot in shots if shot["text"] == texts[1]) == 2


def test_labels_come_back_as_given(tiny_folder):
    labels = [" billing"] * 3 + ["Tech \n"] * 3
    classifier = pickle.loads(pickle.dumps(fitted(tiny_folder, labels)))
    assert accuracy_score(labels, classifier.predict(TEXTS)) == 1
    shown = (classifier.explain(QUERIES, runner_up=which)[0][0] for which in (False, True))
    assert {shot["label"] for shot in shown} == set(labels)
    assert set(classifier.self_check_.recall) == set(labels)
    assert classifier.partial_fit(["More"], ["billing"]).classes_.tolist() == sorted({*labels})


def test_a_second_text_is_not_ignored_in_silence(classifier):
    with pytest.warns(FidiclWarning, match="'text_pair' is ignored"):
        classifier.predict([{"text": "a", "text_pair": "b"}])


@pytest.mark.parametrize(
    ("options", "change"),
    [
        ({}, {"threshold": 0.999}),
        ({"threshold": 0.999}, {"threshold": None}),
        ({}, {"priors": {"good": 1, "bad": 99}}),
        ({"priors": {"good": 1, "bad": 99}}, {"priors": None}),
        ({}, {"dtype": "int8"}),
        ({"fusion": "ensemble"}, {"ensemble_rule": "sum-prob"}),
        ({"fusion": "fid"}, {"length_normalize": True}),
    ],
)
def test_a_setting_that_needs_no_fit_acts_at_once(tiny_folder, tmp_path, options, change):
    def results(classifier):
        return classifier.predict(QUERIES).tolist(), classifier.predict_proba(QUERIES).tolist()

    classifier = fitted(tiny_folder, **options)
    before = results(classifier)
    fresh = FewShotClassifier(**classifier.get_params() | change).fit(TEXTS, LABELS)
    pickled = pickle.dumps(classifier.set_params(**change))
    classifier.save(tmp_path)
    loaded = FewShotClassifier.load(tmp_path, dtype=classifier.dtype)
    with warnings.catch_warnings(action="error"):
        found = results(classifier)
        assert found == results(loaded) == results(pickle.loads(pickled)) != before
    assert found[0] == results(fresh)[0]
    if "dtype" not in change:  # where a new fit would round the shots too
        np.testing.assert_allclose(found[1], results(fresh)[1], atol=1e-6)


def test_assignment_acts_too_and_is_checked(classifier):
    classifier.threshold = 1
    assert classifier.predict(QUERIES).tolist() == [None, None]
    classifier.threshold = 2
    with pytest.raises(InputError, match="from 0 to 1"):
        classifier.predict(QUERIES)


@pytest.mark.parametrize(
    "change", [{"template": "{{ text }}?"}, {"model": "./other"}, {"choices": np.array(LABELS)}]
)
def test_a_setting_that_needs_a_fit_says_so(classifier, expected, change):
    classifier.set_params(**change)
    for one in (classifier, pickle.loads(pickle.dumps(classifier))):
        with pytest.warns(FidiclWarning, match=f"{next(iter(change))} changed after fitting"):
            np.testing.assert_array_equal(one.predict_proba(QUERIES), expected)


def test_priors_may_wait_for_the_class_that_is_added(classifier):
    classifier.set_params(priors={"good": 1, "bad": 1, "fair": 1e30})
    assert classifier.partial_fit(["So so"], ["fair"]).predict(QUERIES).tolist() == ["fair"] * 2


def test_a_relative_model_is_found_from_another_folder(
    tiny_folder, tiny_v10_folder, expected, tmp_path, monkeypatch
):
    shutil.copytree(tiny_folder, tmp_path / "first/model")
    shutil.copytree(tiny_folder, tmp_path / "copy/model")
    monkeypatch.chdir(tmp_path / "first")
    unfitted = pickle.dumps(FewShotClassifier("./model", dtype="float32"))
    classifier = fitted("./model")
    pickled = pickle.dumps(classifier)
    classifier.save(tmp_path)
    assert pickle.loads(pickled).model == "./model"

    monkeypatch.chdir(tmp_path)
    for one in (
        pickle.loads(pickled),
        pickle.loads(unfitted).fit(TEXTS, LABELS),
        FewShotClassifier.load(".", dtype="float32"),
    ):
        np.testing.assert_array_equal(one.predict_proba(QUERIES), expected)

    shutil.rmtree("first/model")
    shutil.copytree(tiny_v10_folder, "first/model")
    monkeypatch.chdir("copy")
    np.testing.assert_array_equal(pickle.loads(pickled).predict_proba(QUERIES), expected)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_fails_at_once_and_says_what_to_do(classifier, tiny_folder, tmp_path):
    classifier.save(tmp_path)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        for call, *arguments in (
            (classifier.predict, QUERIES),
            (classifier.partial_fit, TEXTS, LABELS),
            (FewShotClassifier(tiny_folder).fit, TEXTS, LABELS),
            (FewShotClassifier.load, tmp_path),
            (load_checkpoint, tiny_folder),
        ):
            with pytest.raises(RuntimeError, match="spawn"):
                pool.apply_async(call, arguments).get(60)
    assert classifier.predict(TEXTS).tolist() == LABELS


@pytest.mark.parametrize(
    ("texts", "options", "cause"),
    [
        (["my order 退款", "my order 快递"], {}, "tokenizer cannot read"),
        (["one two three", "one two four"], {"max_tokens": 2}, "cut off"),
    ],
)
def test_shots_that_differ_are_not_called_the_same(tiny_folder, texts, options, cause):
    with pytest.warns(FidiclWarning) as caught:
        FewShotClassifier(Path(tiny_folder), **options).fit(texts, ["a", "b"])
    messages = " ".join(str(warning.message) for warning in caught)
    assert cause in messages and "same text" not in messages


def test_the_warning_for_an_unknown_checkpoint_names_the_layout(tiny_folder):
    with pytest.warns(FidiclWarning, match="in the t5 layout.*--layout paper"):
        fitted(tiny_folder, fusion="fid")


def test_score_leaves_out_withheld_labels(classifier):
    gold = classifier.predict(TEXTS).tolist()
    assert classifier.score(TEXTS, [-1, -1.0, *gold[2:]]) == 1
    with pytest.raises(InputError, match="no accuracy"):
        classifier.score(TEXTS, [-1] * len(TEXTS))


def test_true_and_one_are_one_label(classifier):
    classifier.fit(TEXTS, [1, True, 1.0, 0, False, 0])
    assert classifier.classes_.tolist() == [0, 1]
    assert classifier.score(TEXTS, classifier.predict(TEXTS).astype(bool)) == 1
