import json
import pickle
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from safetensors.numpy import load_file, save_file
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

from fidicl_jax import FewShotClassifier, FidiclWarning, InputError, export_checkpoint
from fidicl_jax.model.record import Record

pytestmark = pytest.mark.filterwarnings("ignore:.*was not trained for")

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

    newer = json.loads(load_file(path)["json"].tobytes()) | {"format_version": 2}
    save_file({"json": np.frombuffer(json.dumps(newer).encode(), np.uint8)}, path)
    with pytest.raises(InputError, match="newer fidicl-jax"):
        FewShotClassifier.load(path)

    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(InputError, match="damaged"):
        FewShotClassifier.load(path)
