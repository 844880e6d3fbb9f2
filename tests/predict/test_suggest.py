"""Choosing rows to label."""

import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fidicl_jax as fi
from fidicl_jax.cli.main import main
from fidicl_jax.predict import pool, text_vectors
from tests.predict.clusters import classifier, draw, fitted, read, write

pytestmark = pytest.mark.filterwarnings("ignore:the self-check cannot tell", "ignore:.*single shot")

TEXTS = [
    f"{size} {thing}"
    for size in ("a big", "one small")
    for thing in ["cat", "dog", "car", "bus", "tree", "rose"]
]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FIDICL_CACHE_DIR", str(tmp_path / "cache"))


def test_with_no_labels_it_covers_every_cluster():
    X, y = draw(400, noise=0.1, names=range(10))
    assert {y[position] for position in classifier().suggest(X, 10)} == set(range(10))


def test_with_labels_it_finds_a_missing_class_and_favours_doubt():
    model, (X, y) = fitted(), draw(400, 1, noise=0.3, names=range(4))
    chosen = model.suggest(X, 12)
    sure = model.predict_proba(X).max(1)
    assert 3 in {y[position] for position in chosen} and sure[chosen].mean() < sure.mean()


def test_it_passes_over_shots_copies_and_empty_rows():
    model, shots, new = fitted(), draw(30)[0], draw(5, 1)[0]
    near = [{"text": "near", "vector": np.add(row["vector"], 1e-3)} for row in (*shots, *new)]
    X = [{"vector": None}, *shots, *new, *new, *near]
    with pytest.warns(fi.FidiclWarning, match="only 4 rows"):
        chosen = model.suggest(X, 16, skip=[31])
    assert sorted(round(X[at]["vector"][0], 1) for at in chosen) == sorted(
        round(row["vector"][0], 1) for row in new[1:]
    )
    for rows, n, cause in ((shots, 1, "not labelled already"), (X, 0, "1 to"), (X, 1001, "1 to")):
        with pytest.raises(fi.InputError, match=cause):
            model.suggest(rows, n)


def test_a_large_pool_gives_the_same_sample_in_any_order(monkeypatch):
    monkeypatch.setattr(pool, "_LEAST_SAMPLED", 40)
    X = draw(300)[0]
    assert classifier().suggest(X, 5) == [299 - at for at in classifier().suggest(X[::-1], 5)]


def test_vectors_are_read_once_and_do_not_depend_on_the_shots(
    tiny_folder, encoder_folder, monkeypatch
):
    counts, original = [], text_vectors.TextVectors._read
    monkeypatch.setattr(
        text_vectors.TextVectors,
        "_read",
        lambda self, e: counts.append(len(e)) or original(self, e),
    )
    model = fi.FewShotClassifier(tiny_folder, encoder=encoder_folder)
    first = model.suggest(TEXTS, 4)
    model.fit([TEXTS[at] for at in first], ["a", "b", "c", "a"])
    assert not {*first} & {*model.suggest(TEXTS, 4)} and counts == [12, 0]
    before = fi.FewShotClassifier(tiny_folder, encoder=encoder_folder).transform([*TEXTS, " "])
    np.testing.assert_allclose(model.transform([*TEXTS, " "]), before, atol=1e-5)
    assert before.shape == (13, 7 * 32 + 24) and np.isnan(before[-1]).all()
    fi.FewShotClassifier(encoder_folder).suggest(TEXTS, 4)
    assert counts[-1] == 12


def test_rounds_of_sheets(encoder_folder, capsys):
    def run(words, status=0):
        assert main([*words.split(), "--model", str(encoder_folder)]) == status
        return capsys.readouterr().err

    def fill_in(labels):
        rows = read("next.csv")
        with Path("next.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(row | {"label": y} for row, y in zip(rows, labels, strict=True))
        return {row["id"] for row, label in zip(rows, labels, strict=True) if label}

    write("pool.jsonl", [{"id": n, "text": f"={text}"} for n, text in enumerate(TEXTS)])
    suggest = "suggest --pool pool.jsonl -n 4 --output"
    run(f"{suggest} next.csv")
    assert [*read("next.csv")[0]] == ["id", "text", "label"]
    assert all(row["text"].startswith("'=") for row in read("next.csv"))
    done = fill_in(["a", "a", "", ""])
    assert "would be lost" in run(f"{suggest} next.csv", 1)
    run(f"{suggest} other.csv --support next.csv")  # one class cannot be fitted yet
    assert not done & {row["id"] for row in read("other.csv")}

    done = fill_in(["a", "a", "b", ""])
    run("predict --support next.csv --save-classifier c.safetensors")
    run(f"{suggest} next.csv --classifier c.safetensors")
    rows = read("next.csv")
    assert [*rows[0]] == ["id", "text", "guess", "label"] and not done & {r["id"] for r in rows}
    assert {row["guess"] for row in rows} <= {"a", "b"}
    fill_in(["", "c", "", "b"])
    run("predict --classifier c.safetensors --add next.csv --save-classifier c.safetensors")
    assert len(fi.FewShotClassifier.load("c.safetensors").shots_) == 5
    fill_in(["", "a", "", "b"])  # a correction
    assert "would be lost" in run(f"{suggest} next.csv --classifier c.safetensors", 1)
    Path("next.csv").write_text(Path("next.csv").read_text() + "1,text,a,too,many\n")
    assert "may hold labels" in run(f"{suggest} next.csv --classifier c.safetensors", 1)
    assert "saved classifier" in run(
        f"{suggest} x.csv --classifier c.safetensors --support next.csv", 1
    )


@pytest.mark.filterwarnings("ignore:.*(have no label|has a label already|is written as)")
def test_a_pools_own_labels_are_passed_over_or_kept_aside(encoder_folder):
    frame = pd.DataFrame({"label": ["a", "b"] * 3 + [None] * 6, "text": TEXTS, "n": range(12)})
    frame.to_parquet("pool.parquet")
    chosen = fi.suggest_file(
        "pool.parquet", "next.parquet", 3, support="pool.parquet", model=encoder_folder
    )
    found = pd.read_parquet("next.parquet")
    assert min(chosen) >= 6 and found.n.tolist() == chosen and found.label.isna().all()
    frame.assign(label="old").to_parquet("pool.parquet")
    fi.suggest_file("pool.parquet", "next.csv", 3, model=encoder_folder)
    assert {(row["label_2"], row["label"]) for row in read("next.csv")} == {("old", "")}


@pytest.mark.filterwarnings("ignore:.*have no label")
def test_with_several_labels_an_empty_cell_of_a_sheet_is_no_shot(encoder_folder):
    options = {"multi_label": True, "model": encoder_folder}
    fi.suggest_file(
        write("pool.jsonl", [{"text": text} for text in TEXTS]), "next.jsonl", 4, **options
    )
    write("next.jsonl", read("next.jsonl"), ["a, b", "", "[]", "b"])
    fi.predict_file(support="next.jsonl", save_classifier="c.safetensors", **options)
    shots = fi.FewShotClassifier.load("c.safetensors").shots_
    assert [shot["label"] for shot in shots] == [["a", "b"], [], ["b"]]
