"""Decisions, explanations, weights, corrections, and folders that hold their models."""

import logging
import shutil

import numpy as np
import pytest
from sklearn.metrics import f1_score
from sklearn.model_selection import GridSearchCV

import fidicl_jax as fi
from fidicl_jax.cli.main import main
from fidicl_jax.learners.readout.learner import Readout
from tests.predict.clusters import NAMES, classifier, draw, fitted, read, write

pytestmark = pytest.mark.filterwarnings("ignore:the self-check cannot tell")

TEXTS = ["@shop red apple", "green pear", "ripe plum", "a hammer", "old saw", "new drill"]
LABELS = ["fruit"] * 3 + ["tool"] * 3


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def encoded(monkeypatch):
    """Lists how many texts each fit has its models read."""
    counts, original = [], Readout._read

    def counting(self, examples, classes):
        counts.append(len(examples))
        return original(self, examples, classes)

    monkeypatch.setattr(Readout, "_read", counting)
    return counts


@pytest.mark.filterwarnings("ignore:1 of")
def test_a_decision_gives_its_reason_in_python_and_in_files():
    model = fitted(threshold=0.8)
    X = [*draw(40, 1)[0], {"vector": [50.0] * 12}, {"vector": None}]
    decisions, odds = model.decide(X), model.predict_proba(X)
    assert [one["label"] for one in decisions] == model.predict(X).tolist()
    assert [one["reason"] for one in decisions[-2:]] == ["far", "empty"]
    assert {one["reason"] for one in decisions[:-2]} >= {None, "doubt"}
    for one, row in zip(decisions[:-1], odds, strict=False):
        assert one["confidence"] == pytest.approx(row.max())
        assert one["runner_up"] == model.classes_[np.argsort(row)[-2]]
        assert (one["label"] is None) == (one["reason"] is not None)

    model.save("c.safetensors")
    write("q.jsonl", [row | {"reason": "mine"} for row in X])
    fi.predict_file("q.jsonl", "out.jsonl", classifier="c.safetensors", top=1)
    names = {"label": "prediction", "reason": "prediction_reason"}
    for row, one in zip(read("out.jsonl"), decisions, strict=True):
        assert row["reason"] == "mine"
        assert {key: row[names.get(key, key)] for key in one} == pytest.approx(one)


@pytest.mark.parametrize(("names", "abstain"), [(NAMES, "human"), ((1, 2, 3), -1)])
def test_an_abstain_label_keeps_scikit_learn_working(names, abstain):
    X, y = draw(45, names=names)
    model = classifier(abstain_label=abstain)
    grid = {"threshold": [0.4, 0.99]}
    search = GridSearchCV(model, grid, scoring="f1_macro", cv=3, error_score="raise").fit(X, y)
    assert search.best_params_ == {"threshold": 0.4}
    model.set_params(threshold=0.999).fit(X, y).save("c.safetensors")
    given = fi.FewShotClassifier.load("c.safetensors").predict(X)
    assert abstain in given and f1_score(y, given, average="macro") < 0.5
    assert model.score(X, given) == 1
    with pytest.raises(fi.InputError, match="labels' own kind"):
        classifier(abstain_label=0 if abstain == "human" else "human").fit(X, y)


def test_each_class_may_have_its_own_threshold():
    X = draw(60, 1)[0]
    plain, odds = fitted(threshold=1e-6).predict(X), fitted().predict_proba(X).max(1)
    found = fitted(threshold={"Apple": 0.8, "berry": None}).predict(X)
    is_kept = (plain == "cherry") | ((plain == "apple") & (odds >= 0.8))
    assert found.tolist() == np.where(is_kept, plain, None).tolist()
    with pytest.raises(fi.InputError, match="unknown class 'aple'"):
        fitted(threshold={"aple": 0.5})


def test_shots_are_shown_for_the_prediction_and_apart_for_the_runner_up():
    model, X = fitted(), draw(100, 1, noise=1)[0]
    found = model.decide(X), model.explain(X, 2), model.explain(X, 2, runner_up=True)
    for decision, own, other in zip(*found, strict=True):
        assert [shot["label"] for shot in own] == [decision["label"]] * 2
        assert [shot["label"] for shot in other] == [decision["runner_up"]] * 2
        assert own[0]["weight"] >= own[1]["weight"]


def test_sample_weights():
    (X, y), asked = draw(30), draw(90, 1)[0]

    def odds(X, y, weights=None):
        return classifier().fit(X, y, sample_weight=weights).predict_proba(asked)

    np.testing.assert_allclose(odds(X, y, [3] * 30), odds(X, y), atol=1e-6)
    np.testing.assert_allclose(odds(X, y, [1] * 24 + [0] * 6), odds(X[:24], y[:24]), atol=1e-6)
    assert odds(X, y, [9, 1, 1] * 10)[:, 0].mean() > odds(X, y)[:, 0].mean() + 0.05
    wrong, weights = [*y[:18], *y[19:], y[0]], np.array([1] * 18 + [0.01] * 12)
    truth = np.eye(3, dtype=bool)[np.arange(90) % 3]
    assert odds(X, wrong, weights)[truth].mean() > odds(X, wrong)[truth].mean() + 0.1
    classifier().fit(X, wrong, weights).save("c.safetensors")
    assert [s["weight"] for s in fi.FewShotClassifier.load("c.safetensors").shots_] == [*weights]
    for bad in ([1] * 29, [0] * 30, [-1] * 30, [np.nan] * 30, ["a"] * 30):
        with pytest.raises(fi.InputError, match="weight"):
            odds(X, y, bad)


def test_corrections_equal_a_new_fit_and_encode_nothing(tiny_folder, encoded, caplog):
    def fit(texts, labels):
        return fi.FewShotClassifier(tiny_folder).fit(texts, labels)

    model = fit([*TEXTS, "a nail", "a fig"], [*LABELS, "fruit", "fruit"])
    encoded.clear()
    with caplog.at_level(logging.INFO, "fidicl_jax"):
        model.partial_fit(["A  Nail"], ["tool"]).remove([2, "a fig"])
    assert not encoded and "Replaced the label of shot 7" in caplog.text
    assert [(shot["shot"], shot["label"]) for shot in model.shots_[::5]] == [
        (1, "fruit"),
        (7, "tool"),
    ]
    fresh = fit(*zip(*((shot["text"], shot["label"]) for shot in model.shots_), strict=True))
    np.testing.assert_allclose(model.predict_proba(TEXTS), fresh.predict_proba(TEXTS), atol=1e-4)
    with pytest.warns(fi.FidiclWarning, match="no such shot: '2'"):
        model.remove([2])
    for change, cause in (
        (lambda: model.remove(model.shots_), "every shot"),
        (lambda: model.remove([1, 3]), "single class"),
        (lambda: model.partial_fit(["old saw"] * 2, ["fruit", "tool"]), "different labels"),
    ):
        with pytest.raises(fi.InputError, match=cause):
            change()
    assert len(model.shots_) == 6


@pytest.mark.filterwarnings("ignore:'aple' has a single shot")
@pytest.mark.parametrize("has_t5", [True, False])
def test_a_mistyped_class_goes_with_its_last_shot(tiny_folder, encoder_folder, encoded, has_t5):
    def fit(labels):
        return fi.FewShotClassifier(tiny_folder if has_t5 else encoder_folder).fit(TEXTS, labels)

    model = fit(["aple", *LABELS[1:]])
    encoded.clear()
    model.partial_fit(TEXTS[:1], LABELS[:1])
    assert bool(encoded) == has_t5  # whose prompt lists the classes
    np.testing.assert_allclose(
        model.predict_proba(TEXTS), fit(LABELS).predict_proba(TEXTS), atol=1e-4
    )


def test_the_command_corrects_and_removes_even_through_a_sheet(encoder_folder, capsys, tmp_path):
    fi.FewShotClassifier(encoder_folder).fit(TEXTS, LABELS).save("c.safetensors")
    (tmp_path / "fix.csv").write_text("text,label\n'@shop red apple,tool\nold saw,\n")
    (tmp_path / "drop.csv").write_text("text\nnew drill\n")
    for flags in ("--add fix.csv", "--remove drop.csv", "--remove 4", "--add fix.csv"):
        words = f"predict --classifier c.safetensors {flags} --save-classifier c.safetensors"
        assert main(words.split()) == 0
    assert capsys.readouterr().err.count("Replaced the label of shot 1") == 1
    shots = fi.FewShotClassifier.load("c.safetensors").shots_
    assert {s["shot"]: s["label"] for s in shots} == {1: "tool", 2: "fruit", 3: "fruit", 5: "tool"}


def test_a_folder_with_its_models_needs_nothing_else(tiny_folder, encoder_folder, tmp_path):
    t5, encoder = shutil.copytree(tiny_folder, "t5"), shutil.copytree(encoder_folder, "encoder")
    model = fi.FewShotClassifier(t5, encoder=encoder).fit(TEXTS, LABELS)
    model.save("c.safetensors")
    fi.predict_file(classifier="c.safetensors", save_classifier="built", include_model=True)
    for folder in (t5, encoder):
        shutil.rmtree(folder)
    shutil.move("built", "moved")
    fi.FewShotClassifier.load("moved").save("moved")
    shutil.move("moved", "again")
    found = fi.FewShotClassifier.load("again").predict_proba(TEXTS)
    np.testing.assert_allclose(found, model.predict_proba(TEXTS), atol=1e-5)
    with pytest.raises(fi.InputError, match="a local folder"):
        model.save("c.safetensors", include_model=True)


def test_a_shot_with_a_vector_is_known_by_its_text():
    model, (first, second) = fitted(), draw(2)[0]
    rounded = first | {"vector": np.round(first["vector"], 3)}
    model.partial_fit([rounded], ["berry"]).remove([second["text"]])
    assert (len(model.shots_), model.shots_[0]["label"]) == (29, "berry")


def test_a_classifier_that_would_not_load_is_not_saved():
    classifier(abstain_label=-1).fit(*draw(30, names=(1, 2, 3))).save("c.safetensors")
    more = write("more.jsonl", draw(2, 1)[0], ["other"] * 2)
    with pytest.raises(fi.InputError, match="own kind"):
        fi.predict_file(classifier="c.safetensors", add=more, save_classifier="c.safetensors")
    assert len(fi.FewShotClassifier.load("c.safetensors").shots_) == 30
