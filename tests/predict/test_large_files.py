"""`fast`, `shard`, `estimate` and repeated rows."""

import csv
import json
import random
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, softmax

import fidicl_jax as fi
from fidicl_jax.cli.main import main
from fidicl_jax.data.examples import Example
from fidicl_jax.learners import student
from fidicl_jax.learners.base import Scored
from fidicl_jax.predict import duplicates

pytestmark = pytest.mark.filterwarnings("ignore:the self-check cannot tell")

WORDS = {"fruit": "apple pear plum lemon cherry melon", "tool": "hammer saw drill nail screw axe"}


def write(path, count, seed=0):
    """Each text has five words, and its label is that of most of them."""
    rng, everything = random.Random(seed), " ".join(WORDS.values()).split()
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "label"])
        for _ in range(count):
            words = rng.choices(everything, k=5)
            label = max(WORDS, key=lambda name: sum(w in WORDS[name].split() for w in words))
            writer.writerow([" ".join(words), label])
    return path


def read(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.fixture
def teacher(tmp_path, tiny_folder, encoder_folder):
    """A learner that is always right and counts its queries, in place of a costly T5."""
    seen = []

    def factory(checkpoint):
        fruit = set(checkpoint.tokenizer.encode(WORDS["fruit"]))

        def score(queries):
            for query in queries:
                seen.append(query)
                if len(seen) == state["stop_at"]:
                    raise KeyboardInterrupt
                text = query.input[slice(*query.span)]
                yield [2 * (sum(token in fruit for token in text) - 2.5), 0]

        return lambda shots: score

    state = {"stop_at": None}
    fi.add_learner("counting", factory)
    support, queries = write(tmp_path / "support.csv", 12), write(tmp_path / "rows.csv", 1500, 1)
    usual = {"support": support, "model": tiny_folder, "fusion": "counting", "dtype": "float32"}

    def predict(output, **options):
        given = {} if "classifier" in options else usual
        given |= {"encoder": encoder_folder} if options.get("fast") else {}
        return fi.predict_file(queries, output and tmp_path / output, **given | options)

    predict.seen, predict.state = seen, state
    with pytest.MonkeyPatch.context() as patch:  # its counting would change its code's hash
        patch.setattr("fidicl_jax.predict.storage.code_identity", lambda _: "")
        yield predict
    fi.learners.registry.FACTORIES.pop("counting")


def test_fast_keeps_its_agreement_and_can_be_saved_and_sharded(teacher, tmp_path):
    teacher("full.jsonl")
    teacher.seen.clear()
    saved = tmp_path / "saved"
    summary = teacher("fast.jsonl", fast=True, agreement=0.9, save_classifier=saved)
    full, fast = read(tmp_path / "full.jsonl"), read(tmp_path / "fast.jsonl")
    agrees = np.array([a["prediction"] == b["prediction"] for a, b in zip(full, fast, strict=True)])
    by_student = np.array([row["answered_by"] == "student" for row in fast])
    assert agrees[~by_student].all() and 0.87 < agrees.mean() < 1 and summary.agreement >= 0.9
    assert 300 < summary.by_student == by_student.sum()
    assert len(teacher.seen) <= 500 + (~by_student).sum()

    for number in (1, 2, 3):
        teacher(f"{number}.jsonl", classifier=saved, dtype="float32", shard=(number, 3))
    joined = [row for number in (1, 2, 3) for row in read(tmp_path / f"{number}.jsonl")]
    assert [row["prediction"] for row in joined] == [row["prediction"] for row in fast]
    teacher("slow.jsonl", classifier=saved, dtype="float32", fast=False)
    assert read(tmp_path / "slow.jsonl") == full
    with pytest.warns(fi.FidiclWarning, match="student .* is dropped"):
        assert not teacher(None, classifier=saved, threshold=0.9, limit=5).by_student


@pytest.mark.parametrize("stop_at", [300, 520])
def test_fast_resumes_in_its_sample_and_after_it(teacher, tmp_path, stop_at):
    teacher("whole.jsonl", fast=True)
    needed, before = len(teacher.seen), set(tmp_path.iterdir())
    teacher.seen.clear()
    teacher.state["stop_at"] = stop_at
    with pytest.raises(KeyboardInterrupt):
        teacher("stopped.jsonl", fast=True)
    teacher("stopped.jsonl", fast=True)
    assert len(teacher.seen) <= needed + 5
    for ours, theirs in zip(*map(read, tmp_path.glob("*.jsonl")), strict=True):
        assert ours["probabilities"] == pytest.approx(theirs["probabilities"], abs=1e-3)
    assert set(tmp_path.iterdir()) - before == {tmp_path / "stopped.jsonl"}


def test_a_small_file_gets_no_student(teacher, tmp_path):
    assert teacher("out.jsonl", fast=True, limit=50).agreement is None
    assert {row["answered_by"] for row in read(tmp_path / "out.jsonl")} == {"full"}


@pytest.mark.parametrize("rule", [(False, None), (False, 0.6), (True, None)])
def test_the_held_out_agreement_holds_on_new_rows(rule):
    rng, rule = np.random.default_rng(0), student.Rule(*rule)
    vectors = rng.normal(size=(6000, 12)).astype(np.float32)
    logits = 2 * vectors[:, :3] + rng.normal(size=(6000, 3))
    taught = expit(logits) if rule.multi_label else softmax(logits, 1)
    found = student.fit_student(vectors[:1000], taught[:1000], rule, 0.95)
    ours = student._as_probabilities(found.raw(vectors[1000:]), rule)
    is_kept = rule.margins(ours) >= found.least_margin
    is_wrong = (rule.labels(ours) != rule.labels(taught[1000:])).any(1)
    assert 1 - (is_kept & is_wrong).mean() == pytest.approx(0.95, abs=0.02)
    assert 1 - is_kept.mean() == pytest.approx(found.sent_back[0], abs=0.05)


def test_shards_together_are_the_whole_job(tmp_path, encoder_folder):
    support, queries = write(tmp_path / "support.csv", 12), write(tmp_path / "rows.csv", 5, 1)
    flags = f"predict --support {support} --queries {queries} --model {encoder_folder}"
    flags += f" --unlabelled {queries} --dtype float32 --output"
    for name, more in [("all", []), *((n, ["--shard", f"{n}/7"]) for n in range(1, 8))]:
        assert main([*flags.split(), str(tmp_path / f"{name}.jsonl"), *more]) == 0
    joined = [row for n in range(1, 8) for row in read(tmp_path / f"{n}.jsonl")]
    for ours, theirs in zip(joined, read(tmp_path / "all.jsonl"), strict=True):
        assert ours["text"] == theirs["text"]
        assert ours["scores"] == pytest.approx(theirs["scores"], abs=1e-3)


def test_an_estimate_covers_both_ways_and_writes_nothing(teacher, tmp_path, encoder_folder):
    found = teacher("out.jsonl", estimate=True, encoder=encoder_folder, fast=True)
    with (tmp_path / "rows.csv").open() as file:
        assert found.estimate.distinct_rows == len({row["text"] for row in csv.DictReader(file)})
    assert found.rows == 1500 and 0 < found.estimate.sent_back < 1
    assert min(found.estimate.seconds, found.estimate.fast_seconds, found.estimate.peak_bytes) > 0
    assert {path.name for path in tmp_path.iterdir()} == {"rows.csv", "support.csv"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shard": (0, 4)}, "no shard 0/4: shards count from 1"),
        ({"shard": (5, 4)}, "no shard 5/4"),
        ({"shard": "1/4"}, "shard must be"),
        ({"agreement": 0.9}, "needs --fast"),
        ({"agreement": 95, "fast": True}, "between 0 and 1"),
        ({"estimate": True, "save_classifier": "saved"}, "writes nothing"),
        ({"explain": 2, "fast": True}, "cannot explain"),
        ({"fast": True, "encoder": "none"}, "needs a sentence encoder"),
    ],
)
def test_bad_options_are_refused_before_a_row_is_scored(teacher, options, message):
    with pytest.raises(fi.InputError, match=message):
        teacher(None, **options)
    assert not teacher.seen


@settings(max_examples=50)
@given(st.lists(st.integers(0, 9) | st.none(), max_size=40), st.integers(1, 9))
def test_each_distinct_query_is_scored_once_and_in_order(texts, chunk):
    seen = []

    def score(examples):
        seen.extend(int(example.input[0]) for example in examples)
        return (Scored(example.input * 2.0) for example in examples)

    queries = [(None if text is None else Example(np.array([text])), text) for text in texts]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(duplicates, "_CHUNK_ROWS", chunk)
        found = [
            (one and one.scores[0] / 2, tag) for one, tag in duplicates.score_once(score, queries)
        ]
    assert found == [(text, text) for text in texts]
    assert sorted(seen) == sorted(set(texts) - {None})


@pytest.mark.filterwarnings("ignore::fidicl_jax.FidiclWarning")
def test_rows_that_the_student_was_not_taught_for_go_to_the_full_classifier(tiny_folder, tmp_path):
    rng, names = np.random.default_rng(0), ["red", "green", "blue"]

    def rows(count, shift=0, **more):
        vectors = 3 * np.eye(8)[np.arange(count) % 3] + rng.normal(size=(count, 8)) + shift
        return [
            {"text": "a row", "e": vector.tolist(), "label": names[n % 3], **more}
            for n, vector in enumerate(vectors)
        ]

    odd = rows(12, choices=names[:2]) + rows(12, shift=6 * (np.arange(8) == 5))
    for name, some in (("shots", rows(24)), ("rows", odd + rows(660))):
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in some))
    options = {"support": tmp_path / "shots.jsonl", "model": tiny_folder, "embedding_column": "e"}
    found = []
    fi.predict_file(
        tmp_path / "rows.jsonl", fast=True, threshold=0.1, on_row=found.append, **options
    )
    by = [row.added["answered_by"] for row in found]
    assert set(by[:24]) == {"full"} and by.count("student") > 300
