"""`evaluate`, `load_results` and `write_report`, as a researcher calls them."""

import csv
import gc
import importlib.util
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import fidicl_jax as fi
from fidicl_jax.cli.main import main
from fidicl_jax.data.store import Store
from fidicl_jax.io import lock
from fidicl_jax.io.paths import as_path
from fidicl_jax.results.folder import ResultFolder
from tests import stores

RELEASED = Path(__file__).parents[1] / "released/ff060b6"


@pytest.fixture
def store(tmp_path, checkpoint):
    return stores.small_store(tmp_path / "store", checkpoint.tokenizer)


@pytest.fixture
def evaluate(checkpoint, store):
    bindings = {"Data.store": store.root, "Evaluation.build": False, "Protocol.seeds": [7, 8]}
    usual = {"model": checkpoint, "tasks": "few", "fusion": "zero-shot"}
    return lambda **given: fi.evaluate(config=fi.load_config(bindings=bindings), **usual | given)


@pytest.mark.filterwarnings("ignore:.*was not trained for fid")
def test_a_call_in_a_thread_gives_the_commands_table(
    evaluate, store, tiny_folder, tmp_path, capsys
):
    given = {"fusion": ["fid"], "seeds": range(1), "shots": np.int64(2), "dtype": "float32"}
    with ThreadPoolExecutor() as pool:
        results = pool.submit(evaluate, model=tiny_folder, output=tmp_path / "a", **given).result()
    assert capsys.readouterr() == ("", "")
    flags = f"--model {tiny_folder} --store {store.root} --no-build --output {tmp_path / 'b'}"
    flags += " --tasks few --fusion fid --seeds 0 --shots 2 --dtype float32"
    assert main(["evaluate", *flags.split()]) == 0
    with (tmp_path / "b/results.csv").open() as file:
        (row,) = csv.DictReader(file)
    assert results.to_pandas().astype(str).to_dict("records") == [row]
    assert results.to_arrow() == fi.load_results(tmp_path / "b").to_arrow()
    assert f"fid, 2 shots: {float(row['accuracy']):.1%} on few" in repr(results)
    assert fi.write_report(results) == tmp_path / "a/report.html"
    assert "fid, 2 shots" in (tmp_path / "a/report.html").read_text()


def test_predictions_give_each_querys_own_text_until_its_data_changes(evaluate, store, checkpoint):
    results, decode = evaluate(tasks="both", limit=5), checkpoint.tokenizer.decode
    queries = {query.row: query for query in stores.examples(9, 400, 3)}
    rows = results.predictions("many").to_pylist()
    assert len(rows) == 5 and len(results.predictions()) == 10
    for row in rows:
        query = queries[row["row"]]
        assert (row["text"], row["gold"]) == (decode(query.input), query.gold)
        assert row["choices"] == list(map(decode, query.choices))
        assert row["prediction"] == np.argmax(row["scores"])
    accuracy = np.mean([row["prediction"] == row["gold"] for row in rows])
    assert accuracy == results.to_arrow()["accuracy"][1].as_py()
    with pytest.raises(fi.InputError, match="did you mean many"):
        results.predictions("mony")

    moved = store.root.rename(store.root.with_name("moved"))
    with pytest.raises(fi.InputError, match=r"is gone.*store="):
        results.predictions()
    assert results.predictions("many", store=moved).to_pylist() == rows
    stores.add_task(Store(moved, store.tokenizer), "many", {"validation": stores.examples(9, 401)})
    with pytest.raises(fi.InputError, match="many template as it was evaluated"):
        results.predictions(store=moved)


def test_queries_that_share_a_source_row_keep_their_own_text(evaluate, store, checkpoint):
    queries = [replace(query, row=query.row // 2) for query in stores.examples(4)]
    stores.add_task(store, "pairs", {"validation": queries})
    texts = [checkpoint.tokenizer.decode(query.input) for query in queries]
    assert evaluate(tasks="pairs").predictions()["text"].to_pylist() == texts
    sampled = evaluate(tasks="pairs", limit=3).predictions()["text"].to_pylist()
    assert sampled in ([*texts[:2], None], [None, *texts[2:]])


def test_a_buckets_path_is_a_result_folder(evaluate, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(lock, "RENEW_SECONDS", 0.05)
    folder = as_path(f"memory://{tmp_path.name}/out")
    results = evaluate(output=folder, progress=True)
    assert "1 results in" in capsys.readouterr().err
    assert fi.load_results(folder).predictions() == results.predictions()
    assert fi.write_report(folder).exists()


def test_results_without_a_folder_leave_nothing_behind(evaluate, checkpoint, monkeypatch):
    results = evaluate(model=replace(checkpoint, name="=1+1"))
    path = results.path
    assert "'=1+1" in (path / "results.csv").read_text()
    assert fi.load_results(path).to_arrow()["model"].to_pylist() == ["=1+1"]
    with monkeypatch.context() as patch, pytest.raises(ImportError, match="pip install pandas"):
        patch.setattr(importlib.util, "find_spec", lambda _: None)
        results.to_pandas()
    del results
    gc.collect()
    assert not path.exists()


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"fusion": "fdi"}, "did you mean fid"),
        ({"fusion": []}, "is empty"),
        ({"seeds": ["0"]}, "Protocol.seeds must be a whole number"),
        ({"layout": "papers"}, "unknown layout"),
        ({"dtype": "int8"}, "was loaded in float32"),
        ({"model": 7}, "Evaluation.model must be text"),
        ({"model": Path("no/export")}, "no model folder"),
        ({"tasks": "fev"}, "did you mean few"),
    ],
)
def test_bad_arguments_are_named_and_write_nothing(evaluate, tmp_path, given, words):
    with pytest.raises(fi.InputError, match=words):
        evaluate(output=tmp_path / "out", **given)
    assert not (tmp_path / "out").exists()


def test_the_releases_folders_load_and_are_reported_without_jax(tmp_path):
    for name in ("results", "study", "store"):
        shutil.copytree(RELEASED / name, tmp_path / name)
    code = f"""
import sys, fidicl_jax as fi
assert fi.load_results("study").to_arrow()["run"].to_pylist() == ["first", "second"]
for name, count in (("results", 60), ("study", 24)):
    results = fi.load_results(name)
    queries = results.predictions(model={str(RELEASED / "model")!r}).to_pylist()
    assert (len(queries), queries[0]["text"]) == (count, "the parcel is lost")
    assert fi.write_report(name).exists()
assert "jax" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_a_lost_tokenizer_and_a_damaged_record_are_named(tmp_path):
    folder = ResultFolder(shutil.copytree(RELEASED / "results", tmp_path / "results"))
    record = replace(folder.read_record(), model=str(tmp_path / "gone"))
    folder.write_record(record)
    with pytest.raises(fi.InputError, match=r"needs the model's tokenizer.*model="):
        fi.load_results(folder.path).predictions()
    folder.write_record(replace(record, templates=7))
    with pytest.raises(fi.InputError, match=r"run\.json is damaged \(templates"):
        fi.load_results(folder.path)


def test_an_output_that_cannot_last_is_refused(evaluate, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(fi.InputError, match="file is a file"):
        evaluate(output=tmp_path / "file/results")
    results = evaluate(limit=2)
    with pytest.raises(fi.InputError, match="temporary"):
        fi.write_report(results)
    assert fi.write_report(results, tmp_path / "page.html").is_file()
