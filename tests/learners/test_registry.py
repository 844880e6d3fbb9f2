import csv
import json
import pickle
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from fidicl_jax import FewShotClassifier, InputError, add_learner, add_method, predict_file
from fidicl_jax.cli.main import main
from fidicl_jax.data.examples import Example
from fidicl_jax.fusion.methods import METHODS
from fidicl_jax.learners import registry
from fidicl_jax.model.record import Record
from tests import stores

EXAMPLE = Path(__file__).parents[2] / "examples/prototypes.py"
TEXTS, LABELS = ["I love it", "love love", "I hate it", "hate hate"], ["good", "good", "bad", "bad"]
QUERIES = ["love", "hate"]


@pytest.fixture(autouse=True)
def own_registry(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    methods = dict(METHODS)
    yield
    registry.FACTORIES.clear()
    METHODS.clear()
    METHODS.update(methods)


def constant(scores):
    return lambda checkpoint: lambda shots: lambda queries: (scores for _ in queries)


def write_files(*queries):
    rows = "".join(f"{text},{label}\n" for text, label in zip(TEXTS, LABELS, strict=True))
    Path("s.csv").write_text(f"text,label\n{rows}")
    Path("q.csv").write_text("\n".join(["text", *queries]))


def written_rows():
    return [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]


def test_the_example_predicts_alike_from_the_command_the_class_and_its_files(tiny_folder):
    write_files(*QUERIES)
    flags = f"--support s.csv --queries q.csv --output out.jsonl --model {tiny_folder}"
    assert main(["predict", *flags.split(), "--fusion=prototypes", f"--module={EXAMPLE}"]) == 0
    written = written_rows()
    assert [row["prediction"] for row in written] == ["good", "bad"]
    expected = [[row["probabilities"][name] for name in ("bad", "good")] for row in written]

    fitted = FewShotClassifier(tiny_folder, fusion="prototypes").fit(TEXTS, LABELS).warmup()
    fitted.save("saved")
    for classifier in (fitted, FewShotClassifier.load("saved"), pickle.loads(pickle.dumps(fitted))):
        assert classifier.fusion_ == "prototypes" and classifier.self_check_ is None
        np.testing.assert_allclose(classifier.predict_proba(QUERIES), expected, atol=1e-4)
    assert fitted.partial_fit(["Paris", "Paris Paris"], ["city"] * 2).predict(
        ["Paris"]
    ).tolist() == ["city"]
    with pytest.raises(InputError, match="only the readout explains itself, not prototypes"):
        fitted.explain(QUERIES)
    registry.FACTORIES.clear()
    with pytest.raises(InputError, match="import its module first"):
        FewShotClassifier.load("saved")


def test_the_example_is_evaluated_and_an_edit_does_not_join_its_results(
    checkpoint, tiny_folder, monkeypatch, capsys
):
    monkeypatch.setattr("fidicl_jax.config.data.has_extra", lambda: False)
    stores.small_store(Path("store"), checkpoint.tokenizer)
    Path("mine.py").write_text(EXAMPLE.read_text())
    flags = f"--model {tiny_folder} --store store --tasks few --shots 2 --output out"
    command = ["evaluate", *flags.split(), "--module", "mine.py", "--fusion", "prototypes"]
    assert main([*command, "--seeds", "0"]) == 0
    Path("mine.py").write_text(f"# A comment changes nothing.\n{EXAMPLE.read_text()}")
    assert main([*command, "--seeds", "1"]) == 0
    rows = list(csv.DictReader(Path("out/results.csv").read_text().splitlines()))
    assert [(row["fusion"], row["seed"]) for row in rows] == [("prototypes", s) for s in "01"]
    Path("mine.py").write_text(EXAMPLE.read_text().replace("= 10.0", "= 2.0"))
    assert main([*command, "--seeds", "0"]) != 0
    assert "the hash of the method prototypes" in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize(("then", "expected"), [(1, "ggg"), (-1, "bbb")])
def test_a_journal_resumes_only_under_the_same_code(tiny_folder, caplog, then, expected):
    def register(good):
        def score(queries):
            for number, _ in enumerate(queries):
                if number == 2 and Path("stop").exists():
                    raise KeyboardInterrupt
                yield [0, good]

        add_learner("mine", lambda checkpoint: lambda shots: score)

    write_files("a", "b", "c")
    job = {"support": "s.csv", "queries": "q.csv", "output": "out.jsonl", "fusion": "mine"}
    register(1)
    Path("stop").touch()
    with pytest.raises(KeyboardInterrupt):
        predict_file(model=tiny_folder, **job)
    Path("stop").unlink()
    register(then)
    with caplog.at_level("INFO", "fidicl_jax"):
        predict_file(model=tiny_folder, **job)
    assert ("Resuming: 2 of 3" in caplog.text) == (then == 1)
    assert "".join(row["prediction"][0] for row in written_rows()) == expected


def test_using_the_example_leaves_its_identity_alone(checkpoint):
    runpy.run_path(str(EXAMPLE))
    before = registry.code_identity("prototypes")
    registry.make_learner("prototypes", checkpoint)
    assert registry.code_identity("prototypes") == before != ""


def test_a_name_registered_again_is_replaced_whatever_it_was(checkpoint):
    query = Example(np.array([5, 6], np.int32), choices=((7,), (8,)))
    add_method("mine")
    for scores in ([1, 0], [0, 1]):
        add_learner("mine", constant(scores))
        assert next(registry.make_learner("mine", checkpoint)([])([query])).tolist() == scores
    for shots in ("joined", "paired"):
        add_method("mine", shots=shots)
        assert registry.make_learner("mine", checkpoint).method.shots == shots
    assert registry.known_names().count("mine") == 1


@pytest.mark.parametrize(
    ("name", "factory", "cause"),
    [
        ("fid", print, "built in"),
        ("readout", print, "built in"),
        ("auto", print, "built in"),
        ("My Own", print, "only a-z"),
        (print, "mine", "only a-z"),
        ("mine", None, "must be a function"),
    ],
)
def test_a_bad_registration_is_refused(name, factory, cause):
    with pytest.raises(InputError, match=cause):
        add_learner(name, factory)
    assert not registry.FACTORIES and "fid" in METHODS


@pytest.mark.parametrize(
    ("factory", "cause"),
    [
        (lambda checkpoint: None, "factory must return a function"),
        (lambda checkpoint: lambda shots: None, "must return a function of the queries"),
        (lambda checkpoint: lambda shots: lambda queries: None, "one row of scores for each"),
        (lambda checkpoint: lambda shots: lambda queries: [[0, 1]], "one row of scores for each"),
        (lambda checkpoint: lambda shots: lambda queries: [[0, 1]] * 3, "one row of scores for"),
        (constant([1, 2, 3]), "each of a query's 2 choices"),
        (constant([1, np.nan]), "a finite score"),
        (constant("good"), "a finite score"),
        (constant({"good": 1, "bad": 0}), "a finite score"),
    ],
)
def test_a_learners_mistake_is_named(tiny_folder, factory, cause):
    add_learner("mine", factory)
    with pytest.raises(InputError, match=cause):
        FewShotClassifier(tiny_folder, fusion="mine").fit(TEXTS, LABELS).predict(QUERIES)


@pytest.mark.parametrize(
    ("trained_for", "options", "expected"),
    [
        (None, {}, "readout"),
        (None, {"fallback": "fid"}, "fid"),
        ("concat", {"fallback": "fid"}, "concat"),
        ("absent", {"has_shots": False}, "zero-shot"),
    ],
)
def test_what_auto_stands_for(checkpoint, trained_for, options, expected):
    checkpoint = replace(checkpoint, record=Record(fusion=trained_for))
    assert registry.resolve_auto(checkpoint, **options).name == expected


def test_a_saved_readout_that_lacks_an_array_is_refused(tiny_folder):
    FewShotClassifier(tiny_folder).fit(TEXTS, LABELS).save("saved")
    arrays = load_file("saved")
    assert arrays["fit/centre"].shape == arrays["evidence/shot_features"].shape[1:]
    assert arrays["fit/centre"].shape[0] == 7 and "fit/frequency" in arrays
    del arrays["fit/liking"]
    save_file(arrays, "saved")
    with pytest.raises(InputError, match="damaged"):
        FewShotClassifier.load("saved")
