"""Sentence encoders and users' vectors under the readout, and which models a task gets."""

import csv
import io
import json
import logging
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone

import fidicl_jax as fi
from fidicl_jax import FewShotClassifier, FidiclWarning, InputError
from fidicl_jax.fusion.engine import Engine
from fidicl_jax.model.sentence_encoder import load_encoder_tokenizer
from fidicl_jax.predict import models
from fidicl_jax.predict.demo import QUERIES, SUPPORT
from fidicl_jax.predict.storage import read_classifier
from fidicl_jax.predict.vectors import read_vector
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore:the self-check cannot tell")


def columns(path):
    with path.open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    return [row["text"] for row in rows], [row["label"] for row in rows]


TEXTS, LABELS = columns(SUPPORT)
ASKED, GOLD = columns(QUERIES)
# Model-written.
JAPANESE = {
    "料金": ["料金が二重に請求されました。", "請求書を送ってください。", "返金はいつですか。"],
    "配送": ["荷物がまだ届きません。", "配達の日時を変更したいです。", "小包はどこですか。"],
}
FOREIGN = [
    "Mon colis n'est toujours pas arrivé et personne ne répond au téléphone.",
    "Meine Rechnung wurde zweimal abgebucht, bitte erstatten Sie den Betrag.",
    "Me han cobrado dos veces el pedido de marzo y quiero un reembolso.",
    "Paket saya belum sampai dan tidak ada yang menjawab telepon.",
    "Моя посылка до сих пор не пришла.",
    "荷物がまだ届きません。",
]


def pairs(by_label):
    return zip(*((text, label) for label, texts in by_label.items() for text in texts), strict=True)


@pytest.fixture
def defaults(monkeypatch, tiny_folder):
    """Makes the tiny T5 the default model. The default encoders are the real ones."""
    monkeypatch.setattr(models, "DEFAULT_MODEL", tiny_folder)
    return lambda **options: FewShotClassifier(tiny_folder, dtype="float32", **options)


@pytest.fixture
def no_t5(monkeypatch):
    return lambda: monkeypatch.setattr(Engine, "encode", lambda *_: pytest.fail("the T5 ran"))


def test_the_default_model_gets_an_encoder_and_a_t5_of_no_weight_is_not_run(
    defaults, no_t5, caplog, monkeypatch
):
    monkeypatch.setattr("fidicl_jax.learners.readout.fit._NO_T5_COST", -100)
    with caplog.at_level(logging.INFO, "fidicl_jax"):
        classifier = defaults().fit(TEXTS, LABELS)
    assert f"{tiny.MINILM}: the shots look like English" in caplog.text
    assert "the T5 0%, the encoder 100%; so the T5 is not run" in caplog.text
    no_t5()
    assert classifier.encoder_ == tiny.MINILM and classifier.score(ASKED, GOLD) >= 0.8
    near, far = classifier.predict_proba([ASKED[0], "Volcanoes form at tectonic plates."]).max(1)
    assert far < near


def test_a_script_that_the_t5_cannot_read_goes_to_the_multilingual_encoder(
    defaults, no_t5, tmp_path
):
    no_t5()
    classifier, asked = defaults().fit(*pairs(JAPANESE)), ["請求額が違います。", "いつ届きますか。"]
    assert classifier.encoder_ == tiny.MULTILINGUAL
    assert classifier.predict(asked).tolist() == ["料金", "配送"]
    classifier.save(tmp_path / "saved")
    for other in (FewShotClassifier.load(tmp_path / "saved", dtype="float32"), classifier):
        other = pickle.loads(pickle.dumps(other))
        np.testing.assert_allclose(
            other.predict_proba(asked), classifier.predict_proba(asked), atol=1e-5
        )


def test_languages_in_any_script_are_told_from_english():
    english = load_encoder_tokenizer(tiny.MINILM)
    assert all(models._is_foreign(english, text) for text in FOREIGN)
    informal = ["@user lol #mondaymotivation can't wait http://t.co/xqzt", "ok", "12 345"]
    assert not any(models._is_foreign(english, text) for text in [*TEXTS, *ASKED, *informal])


def test_no_encoder_is_added_unasked(defaults, tiny_v10_folder):
    assert FewShotClassifier(tiny_v10_folder).fit(TEXTS, LABELS).encoder_ is None
    assert defaults(encoder="none").fit(TEXTS, LABELS).encoder_ is None
    assert defaults(fusion="zero-shot").fit(TEXTS, LABELS).encoder_ is None


def test_without_the_encoders_it_goes_on_with_the_t5_if_that_can_read(
    defaults, monkeypatch, tmp_path
):
    for name in ("ENGLISH_ENCODER", "MULTILINGUAL_ENCODER"):
        monkeypatch.setattr(models, name, str(tmp_path / "absent"))
    with pytest.warns(FidiclWarning, match="going on with the T5 alone"):
        assert defaults().fit(TEXTS, LABELS).encoder_ is None
    with pytest.warns(FidiclWarning), pytest.raises(InputError, match="would be guesses"):
        defaults().fit(*pairs(JAPANESE))


def test_labels_that_the_t5_cannot_read_work(tiny_folder, encoder_folder, tmp_path):
    names = dict(zip(sorted(set(LABELS)), ["料金", "配送", "口座", "其他", "故障"], strict=False))
    classifier = FewShotClassifier(tiny_folder, encoder=encoder_folder)
    classifier.fit(TEXTS, [names[label] for label in LABELS]).save(tmp_path / "saved")
    assert set(classifier.classes_) == set(names.values())
    expected = classifier.predict_proba(ASKED)
    assert np.array_equal(FewShotClassifier.load(tmp_path / "saved").predict_proba(ASKED), expected)


@pytest.mark.parametrize("alone", [False, True])
def test_adding_shots_and_a_class_gives_the_fit_to_all(tiny_folder, encoder_folder, alone):
    options = (
        {"model": encoder_folder} if alone else {"model": tiny_folder, "encoder": encoder_folder}
    )
    whole = FewShotClassifier(dtype="float32", **options)
    order = np.argsort(LABELS, kind="stable")
    texts, labels = np.array(TEXTS)[order], np.array(LABELS)[order]
    cut = labels.tolist().index(labels[-1])
    grown = clone(whole).fit(texts[:cut], labels[:cut], unlabelled=ASKED)
    grown.partial_fit(texts[cut:-1], labels[cut:-1]).partial_fit(texts[-1:], labels[-1:])
    expected = whole.fit(texts, labels, unlabelled=ASKED).warmup().predict_proba(ASKED)
    np.testing.assert_allclose(grown.predict_proba(ASKED), expected, atol=2e-3)


def test_a_saved_classifier_refuses_another_encoder(tiny_folder, encoder_folder, tmp_path):
    folder = shutil.copytree(encoder_folder, tmp_path / "encoder")
    classifier = FewShotClassifier(tiny_folder, encoder=folder).fit(TEXTS, LABELS)
    classifier.save(tmp_path / "saved")
    shutil.rmtree(folder)
    tiny.save_encoder(folder, seed=1)
    with pytest.raises(InputError, match="encoder is not the model that this classifier"):
        FewShotClassifier.load(tmp_path / "saved")
    with pytest.raises(InputError, match="cannot change a saved"):
        FewShotClassifier.load(tmp_path / "saved", encoder="none")
    moved = FewShotClassifier.load(tmp_path / "saved", encoder=encoder_folder)
    assert np.array_equal(moved.predict_proba(ASKED), classifier.predict_proba(ASKED))


def test_an_encoder_needs_the_readout(tiny_folder, encoder_folder):
    with pytest.raises(InputError, match=r"needs the readout.*not fid"):
        FewShotClassifier(tiny_folder, encoder=encoder_folder, fusion="fid").fit(TEXTS, LABELS)
    with pytest.raises(InputError, match="name an encoder or an embedding column"):
        FewShotClassifier("none").fit(TEXTS, LABELS)


def test_a_rows_prediction_does_not_depend_on_the_other_queries(encoder_folder):
    classifier = FewShotClassifier(encoder_folder, dtype="float32").fit(TEXTS, LABELS)
    together = classifier.predict_proba([*ASKED, "", *TEXTS])
    assert np.isnan(together[len(ASKED)]).all()
    np.testing.assert_allclose(classifier.predict_proba(ASKED[1:2]), together[1:2], atol=1e-4)


def clusters(count, seed=0):
    gold = np.arange(count) % 3
    return 3 * np.eye(8)[gold] + np.random.default_rng(seed).normal(size=(count, 8)), gold


def test_own_vectors_work_as_an_array_and_beside_a_t5(tiny_folder, tmp_path):
    (shots, labels), (queries, gold) = clusters(24), clusters(60, 1)
    alone = FewShotClassifier("none", embedding_column="e").fit(shots, labels, unlabelled=queries)
    assert alone.score(queries, gold) > 0.85
    alone.save(tmp_path / "saved")
    loaded = FewShotClassifier.load(tmp_path / "saved")
    assert np.array_equal(loaded.predict_proba(queries), alone.predict_proba(queries))
    assert loaded.partial_fit(queries[:3], gold[:3]).score(queries, gold) > 0.85

    def rows(vectors):
        return [{"text": f"row {n}", "e": vector} for n, vector in enumerate(vectors)]

    beside = FewShotClassifier(tiny_folder, embedding_column="e").fit(rows(shots), labels)
    assert beside.score(rows(queries), gold) > 0.8


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ([1.0, 2.0], "line 3 has a vector of 2 numbers, but the first shot's has 8"),
        ([1.0, None, *[0.0] * 6], "line 3: number 2 of the vector is NaN"),
        ("[0.1 ... 0.2]", "line 3: the vector was shortened"),
        ("high", "line 3: a vector is a list of numbers"),
    ],
)
def test_a_bad_vector_names_its_row_before_any_is_classified(tmp_path, bad, message):
    shots, labels = clusters(12)
    rows = [{"e": list(x), "label": int(y)} for x, y in zip(shots, labels, strict=True)]
    for name, some in (("shots", rows), ("queries", [*rows[:2], {"e": bad}])):
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in some))
    options = {"support": tmp_path / "shots.jsonl", "embedding_column": "e"}
    assert fi.predict_file(tmp_path / "shots.jsonl", **options).rows == 12
    with pytest.raises(InputError, match=message):
        fi.predict_file(tmp_path / "queries.jsonl", on_row=pytest.fail, **options)


@given(st.lists(st.floats(-(2**20), 2**20, width=32), min_size=1, max_size=30))
def test_a_vector_reads_the_same_however_it_was_saved(values):
    printed = np.array2string(np.array(values), floatmode="unique")
    for cell in (values, json.dumps(values), printed, ",".join(map(repr, values))):
        assert read_vector(cell, "").tolist() == values


@pytest.mark.filterwarnings("ignore:the label '料金' is unknown")
def test_classifiers_of_format_3_score_as_they_did():
    folder = Path(__file__).parent
    alone = FewShotClassifier.load(folder / "classifier_v3_encoder.safetensors", dtype="float32")
    then = [[0.0024, 0.003, 0.9942, 0.0004]]
    np.testing.assert_allclose(alone.predict_proba(["Where is my parcel?"]), then, atol=1e-3)

    # A T5, own vectors, unlabelled rows and a student, which answers the first of these rows.
    options = {"model": folder.parent / "released/ff060b6/model", "dtype": "float32"}
    quick = FewShotClassifier.load(folder / "classifier_v3_student.safetensors", **options)
    rows = [{"text": "my box", "e": [*start, *[0] * 6]} for start in ([3, 0], [1.4, 1.4])]
    then = [[0.0001, 0.0001, 0.9998], [0.2544, 0.481, 0.2646]]
    np.testing.assert_allclose(quick.predict_proba(rows), then, atol=1e-3)


def test_a_description_that_comes_with_new_shots_reaches_the_encoder(encoder_folder):
    described = {LABELS[0]: "a payment or an invoice"}
    grown = FewShotClassifier(encoder_folder, dtype="float32").fit(TEXTS[:-1], LABELS[:-1])
    grown.set_params(descriptions=described).partial_fit(TEXTS[-1:], LABELS[-1:])
    whole = clone(grown).fit(TEXTS, LABELS)
    names = [one._fitted.predictor.fitted.evidence.name_features for one in (grown, whole)]
    np.testing.assert_allclose(*names, atol=1e-5)


def test_unlabelled_rows_need_shots_and_may_be_piped(tiny_folder, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="give some with --support"):
        fi.predict_file(QUERIES, choices=["a", "b"], unlabelled=QUERIES, model=tiny_folder)
    lines = "".join(json.dumps({"text": text}) + "\n" for text in ASKED)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(lines.encode())))
    options = {"support": SUPPORT, "model": tiny_folder, "save_classifier": tmp_path / "saved"}
    fi.predict_file(unlabelled="-", format="jsonl", **options)
    assert len(read_classifier(tmp_path / "saved").task.unlabelled) == len(ASKED)
