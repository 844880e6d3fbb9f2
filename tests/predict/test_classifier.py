import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pyarrow as pa
import pytest
from safetensors.numpy import load_file, save_file
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from fidicl_jax import FewShotClassifier, FidiclWarning, InputError, export_checkpoint
from fidicl_jax.fusion.engine import Engine
from fidicl_jax.model.record import Record

pytestmark = pytest.mark.filterwarnings("ignore::fidicl_jax.FidiclWarning")

TEXTS = ["I love it", "Wonderful stuff", "A great day", "I hate it", "Awful stuff", "A bad day"]
LABELS = ["good"] * 3 + ["bad"] * 3
QUERIES = ["What a lovely film", "This is terrible"]


def fitted(folder, labels=LABELS, **options):
    return FewShotClassifier.from_pretrained(folder, dtype="float32", **options).fit(TEXTS, labels)


@pytest.mark.parametrize("fusion", ["auto", "fid", "ensemble"])
def test_predict_is_the_arg_max_and_survives_saving(tiny_folder, tmp_path, fusion):
    classifier = fitted(tiny_folder, fusion=fusion)
    probabilities = classifier.predict_proba(QUERIES + TEXTS)
    np.testing.assert_allclose(probabilities.sum(1), 1)
    best = classifier.classes_[probabilities.argmax(1)]
    assert classifier.predict(QUERIES + TEXTS).tolist() == best.tolist()

    classifier.save(tmp_path / "saved")
    loaded = FewShotClassifier.load(tmp_path / "saved", dtype="float32")
    assert loaded.fusion_ == classifier.fusion_
    np.testing.assert_array_equal(loaded.predict_proba(QUERIES + TEXTS), probabilities)


def test_the_readout_follows_the_shots_labels():
    classifier = fitted("google/flan-t5-small", ["tier 1"] * 3 + ["tier 2"] * 3)
    assert classifier.fusion_ == "readout"
    assert classifier.predict(QUERIES).tolist() == ["tier 1", "tier 2"]
    classifier.fit(TEXTS, ["tier 2"] * 3 + ["tier 1"] * 3)
    assert classifier.predict(QUERIES).tolist() == ["tier 2", "tier 1"]


def test_the_readout_ignores_the_shots_order(tiny_folder):
    classifier = fitted(tiny_folder)
    forward = classifier.predict_proba(QUERIES)
    backward = classifier.fit(TEXTS[::-1], LABELS[::-1]).predict_proba(QUERIES)
    np.testing.assert_allclose(forward, backward, atol=1e-4)


def test_numbers_stay_numbers(tiny_folder, tmp_path):
    labels = np.array([10, 10, 10, 2, 2, 2])
    fitted(tiny_folder, labels).save(tmp_path)
    loaded = FewShotClassifier.load(tmp_path, dtype="float32")
    assert loaded.classes_.tolist() == [2, 10]
    assert loaded.score(TEXTS, labels) == 1


def test_auto_takes_the_checkpoints_own_method(checkpoint, tiny_folder, tmp_path):
    record = Record(fusion="fid", layout="paper", length_normalize=True)
    export_checkpoint(replace(checkpoint, record=record), tmp_path / "model")
    named = fitted(tiny_folder, fusion="fid", layout="paper", length_normalize=True)
    own = fitted(tmp_path / "model")
    np.testing.assert_array_equal(own.predict_proba(QUERIES), named.predict_proba(QUERIES))
    with pytest.warns(FidiclWarning, match="trained for fid, not concat"):
        fitted(tmp_path / "model", fusion="concat")


def test_empty_input(tiny_folder):
    classifier = fitted(tiny_folder)
    with pytest.warns(FidiclWarning, match="2 of 3 queries have no text"):
        assert classifier.predict([" ", TEXTS[0], None]).tolist() == [None, "good", None]
    assert classifier.predict_proba([]).shape == (0, 2)


def test_templates_read_mappings(tiny_folder):
    pairs = [dict(zip("ab", text.split(" ", 1), strict=True)) for text in TEXTS]
    paired = FewShotClassifier(tiny_folder, template="{{ a }} {{ b }}", dtype="float32")
    whole = fitted(tiny_folder, template="{{ text }}")
    np.testing.assert_array_equal(
        paired.fit(pairs, LABELS).predict_proba(pairs), whole.predict_proba(TEXTS)
    )


def test_arrays_frames_and_gaps(tiny_folder):
    classifier = fitted(tiny_folder)
    expected = classifier.predict_proba(QUERIES)
    classifier.fit(pa.table({"Text": TEXTS}), np.array(LABELS)[:, None])
    np.testing.assert_array_equal(classifier.predict_proba(np.array(QUERIES)), expected)
    with pytest.warns(FidiclWarning, match="no text"):
        assert classifier.score(pa.array([TEXTS[0], None]), ["Good ", "bad"]) == 1


def test_it_can_cross_a_process_boundary(tiny_folder):
    classifier = fitted(tiny_folder)
    copy = pickle.loads(pickle.dumps(classifier))
    np.testing.assert_array_equal(copy.predict_proba(QUERIES), classifier.predict_proba(QUERIES))


def test_a_clone_is_unfitted(tiny_folder):
    copy = clone(fitted(tiny_folder, fusion="fid"))
    assert copy.fusion == "fid"
    with pytest.raises(NotFittedError):
        copy.predict(QUERIES)


@pytest.mark.parametrize(
    ("texts", "labels", "cause"),
    [
        (TEXTS, LABELS[:2], "6 texts but 2 labels"),
        ("one string", LABELS, "list of texts"),
        (TEXTS, ["same"] * 6, "single label"),
        ([], [], "no rows"),
        (TEXTS[:2], np.eye(2), "not a string or a number"),
        (["hi"] * 10_001, ["a"] * 10_001, "limit of 10,000 shots"),
    ],
)
def test_bad_shots_are_refused_before_the_model_loads(texts, labels, cause):
    with pytest.raises(InputError, match=cause):
        FewShotClassifier("./absent").fit(texts, labels)


def test_loading_refuses_what_it_cannot_use(tiny_folder, tiny_v10_folder, tmp_path):
    path = tmp_path / "saved"
    fitted(tiny_folder).save(path)
    with pytest.raises(InputError, match="not the model"):
        FewShotClassifier.load(path, model=tiny_v10_folder)

    newer = json.loads(load_file(path)["json"].tobytes()) | {"format_version": 4}
    save_file({"json": np.frombuffer(json.dumps(newer).encode(), np.uint8)}, path)
    with pytest.raises(InputError, match="newer fidicl-jax"):
        FewShotClassifier.load(path)

    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(InputError, match="damaged"):
        FewShotClassifier.load(path)


def test_a_classifier_of_format_1_scores_as_it_did(tmp_path):
    old = FewShotClassifier.load(
        Path(__file__).with_name("classifier_v1.safetensors"), dtype="float32"
    )
    then = [[5.62412e-02, 9.437588e-01], [9.990656e-01, 9.34381e-04]]
    np.testing.assert_allclose(old.predict_proba(QUERIES), then, atol=1e-4)
    old.save(tmp_path)
    again = FewShotClassifier.load(tmp_path, dtype="float32")
    np.testing.assert_allclose(again.predict_proba(QUERIES), then, atol=1e-4)
    assert again.partial_fit(["A great day"], ["good_one"]).self_check_.shots == 5


MANY = [f"the rather long and very dull name of class number {n}" for n in range(12)]


def many(first=0, last=11, each=2):
    labels = [name for name in MANY[first:last] for _ in range(each)]
    return [f"{name[-9:]} {'and so on ' * (n % each)}" for n, name in enumerate(labels)], labels


@pytest.fixture
def encoded(monkeypatch):
    """The number of texts in each call of the encoder."""
    counts, encode = [], Engine.encode
    monkeypatch.setattr(Engine, "encode", lambda e, g: counts.append(len(g)) or encode(e, g))
    return counts


@pytest.mark.parametrize(
    ("old", "new", "texts"),
    [
        ((TEXTS[1:5], LABELS[1:5]), (TEXTS[::5], LABELS[::5]), 2),
        (many(), many(11, 12), 2 + 1 + 1),  # with the new name, and the blank prompt for it
    ],
)
def test_added_shots_alone_are_encoded(tiny_folder, tmp_path, encoded, old, new, texts):
    classifier = FewShotClassifier(tiny_folder, dtype="float32")
    whole = classifier.fit(old[0] + new[0], old[1] + new[1]).predict_proba(QUERIES)
    classifier.fit(*old).save(tmp_path)
    encoded.clear()
    grown = FewShotClassifier.load(tmp_path, dtype="float32").partial_fit(*new)
    assert sum(encoded) == texts
    np.testing.assert_allclose(grown.predict_proba(QUERIES), whole, atol=2e-3)


def test_the_decoder_scores_a_shortlist(tiny_folder, monkeypatch):
    classifier = FewShotClassifier(tiny_folder, dtype="float32", choices=MANY)
    with pytest.warns(FidiclWarning, match="by name alone"):
        classifier.fit(*many())
    names, decode = [], Engine.decode

    def counting(engine, passes, *rest):
        names.extend(len(one.answers) - one.num_probes for one in passes)
        return decode(engine, passes, *rest)

    monkeypatch.setattr(Engine, "decode", counting)
    assert classifier.predict([many()[0][0], MANY[11]]).tolist() == [MANY[0], MANY[11]]
    assert names == [0, 0, 5, 5]


@pytest.mark.parametrize(
    ("options", "shots"),
    [
        ({"choices": MANY}, many()),
        ({"fusion": "fid-matched"}, (TEXTS, LABELS)),
    ],
)
def test_after_warmup_threads_agree_and_nothing_compiles(tiny_folder, caplog, options, shots):
    classifier = FewShotClassifier(tiny_folder, dtype="float32", max_tokens=110, **options)
    classifier.fit(*shots)
    jobs = [QUERIES[:1], ["word " * 500], ["a b " * n for n in range(1, 90, 2)], TEXTS]
    expected = classifier.predict_proba(TEXTS)
    classifier.warmup()
    jax.config.update("jax_log_compiles", True)
    try:
        with ThreadPoolExecutor(4) as pool:
            found = list(pool.map(classifier.predict_proba, jobs * 2))
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(1)
        assert "Compiling" in caplog.text
    finally:
        jax.config.update("jax_log_compiles", False)
    np.testing.assert_allclose(found[3], expected, atol=1e-3)
    for one, other in zip(found[:4], found[4:], strict=True):
        np.testing.assert_array_equal(one, other)


def test_it_works_in_a_pipeline_under_cross_validation(tiny_folder):
    texts = [f"{word} {word} {n}" for word in ("APPLE", "TRAIN") for n in range(6)]
    lower = FunctionTransformer(lambda rows: [row.lower() for row in rows])
    pipeline = make_pipeline(lower, FewShotClassifier.from_pretrained(tiny_folder, dtype="float32"))
    scores = cross_val_score(pipeline, texts, [0] * 6 + [1] * 6, cv=2, error_score="raise")
    assert scores.mean() > 0.8


def test_priors_multiply_the_odds(tiny_folder):
    even, skewed = (
        fitted(tiny_folder, priors=priors).predict_proba(QUERIES)
        for priors in ("uniform", {"Bad": 9, "good": 1})
    )
    np.testing.assert_allclose(skewed[:, 0] / skewed[:, 1], 9 * even[:, 0] / even[:, 1], rtol=1e-4)


def test_a_description_stands_in_for_the_name(tiny_folder):
    described = fitted(tiny_folder, [2] * 3 + [1] * 3, descriptions={1: "bad", 2: "good"})
    expected = fitted(tiny_folder).predict_proba(QUERIES)
    np.testing.assert_allclose(described.predict_proba(QUERIES), expected, atol=1e-5)


def test_a_long_text_can_keep_its_tail(tiny_folder):
    classifier = fitted(tiny_folder, max_tokens=6, keep_tail=True)
    with pytest.warns(FidiclWarning, match="1 of 2 queries were cut to at most 6"):
        long, short = classifier.predict_proba(
            ["one two three and so on four five six", "one two three four five six"]
        )
    np.testing.assert_allclose(long, short, atol=1e-5)


def test_several_labels_as_lists_or_as_a_table(tiny_folder):
    table = np.array([[1, 0], [1, 0], [1, 1], [0, 1], [0, 1], [0, 0]])
    lists = [[name for name, has in zip("yx", row, strict=True) if has] for row in table]
    for labels in (lists, table, table.tolist()):
        classifier = fitted(tiny_folder, labels, multi_label=True, choices=["y", "x"])
        np.testing.assert_array_equal(classifier.predict(TEXTS), table)
        assert classifier.score(TEXTS, labels) == 1


@pytest.mark.parametrize(
    ("texts", "labels", "cause"),
    [
        (TEXTS[:4], LABELS[:4], "'bad' has a single shot"),
        ([*TEXTS[:5], TEXTS[0]], LABELS, "shot 1 and shot 6 have the same text but different"),
        (["same"] * 6, LABELS, "all have the same text"),
        (TEXTS, ["a", "b"] * 3, "cannot tell this classifier from guessing"),
    ],
)
def test_doubtful_shots_give_a_warning_and_a_valid_result(tiny_folder, texts, labels, cause):
    with pytest.warns(FidiclWarning) as caught:
        classifier = FewShotClassifier(tiny_folder, dtype="float32").fit(texts, labels)
    assert any(cause in str(warning.message) for warning in caught)
    np.testing.assert_allclose(classifier.predict_proba(QUERIES).sum(1), 1)


def test_labels_that_differ_in_unicode_form_are_one(tiny_folder):
    labels = ["caf\u00e9", "cafe\u0301", "\uff43af\u00e9", *LABELS[3:]]
    assert fitted(tiny_folder, labels).classes_.tolist() == ["bad", "caf\u00e9"]


def test_threads_that_add_shots_lose_none(tiny_folder):
    classifier = fitted(tiny_folder)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: classifier.partial_fit([f"fine {n}"], ["good"]), range(4)))
    assert classifier.self_check_.shots == 10


def test_a_loaded_classifier_can_learn_other_labels(tiny_folder, tmp_path):
    fitted(tiny_folder, ["very_good"] * 3 + ["very_bad"] * 3).save(tmp_path)
    loaded = FewShotClassifier.load(tmp_path, dtype="float32")
    assert loaded.fit(TEXTS, LABELS).classes_.tolist() == ["bad", "good"]


def test_a_threshold_rejects_text_that_fits_no_class():
    things = ["card", "new card", "bank card", "debit card", "credit card"]
    texts = [
        ask.format(thing)
        for ask in ("When will my {} arrive?", "I lost my {}.")
        for thing in things
    ]
    classifier = FewShotClassifier("google/flan-t5-small", dtype="float32", threshold=0.1)
    classifier.fit(texts, ["delivery"] * 5 + ["lost"] * 5)
    queries = ["I lost my old card.", "Whales sing to each other across whole oceans"]
    assert classifier.predict(queries).tolist() == ["lost", None]
