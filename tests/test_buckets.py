"""Models and outputs at URLs. fsspec's memory:// stands in for a bucket."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from fidicl_jax import FewShotClassifier, InputError, export_checkpoint, load_checkpoint
from fidicl_jax.cli.main import main
from fidicl_jax.io.atomic import check_writable, replacing
from fidicl_jax.io.paths import as_path, is_remote, matching
from fidicl_jax.model.checkpoint import load_tokenizer
from fidicl_jax.model.files import locate
from fidicl_jax.model.record import Record
from fidicl_jax.results.folder import ResultFolder
from tests import stores


@pytest.fixture
def bucket(tmp_path):
    return f"memory://{tmp_path.name}/run[1]"  # not a wildcard


@pytest.fixture
def model(bucket, checkpoint):
    export_checkpoint(checkpoint, f"{bucket}/model")
    return f"{bucket}/model"


def spy(monkeypatch, method, before):
    """Calls `before` with the name of each file that the bucket is about to send or take."""
    real = getattr(MemoryFileSystem, method)

    def wrapper(files, source, target):
        before(Path(source).name)
        real(files, source, target)

    monkeypatch.setattr(MemoryFileSystem, method, wrapper)


def test_local_names_stay_plain_paths(tiny_folder):
    assert as_path("file:///a/b") == as_path("/a/b") == Path("/a/b")
    assert not any(map(is_remote, ["file:///a", "a/b://c", "org/model", Path("a")]))
    assert locate(f"file://{tiny_folder}").name == str(tiny_folder)
    script = "import sys, fidicl_jax.io.versioned; sys.exit('fsspec' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_url_that_cannot_work_says_why(monkeypatch):
    with pytest.raises(InputError, match="unknown URL scheme 'gz'"):
        as_path("gz://a/b")
    with pytest.raises(InputError, match="names no bucket"):
        as_path("memory://")

    def absent(scheme):
        raise ImportError(scheme)

    monkeypatch.setattr(fsspec, "get_filesystem_class", absent)
    with pytest.raises(InputError, match="the gcs extra"):
        as_path("gs://a/b")


def test_a_file_is_uploaded_only_on_success(bucket):
    path = as_path(bucket) / "a.txt"
    check_writable(path)
    with replacing(path) as temporary:
        temporary.write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as temporary:
        temporary.write_text("new")
        raise KeyboardInterrupt
    assert [one.read_text() for one in matching(path.parent, "*")] == ["old"]
    with pytest.raises(InputError, match="a folder"):
        check_writable(path.parent)


def test_files_are_fetched_once_and_again_after_an_export(model, checkpoint, monkeypatch):
    fetched = []
    spy(monkeypatch, "get_file", fetched.append)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(load_tokenizer, [model] * 4))
    assert fetched == ["config.json", "spiece.model"]
    loaded = load_checkpoint(f"{model}/")
    assert (loaded.name, loaded.fingerprint) == (model, checkpoint.fingerprint)
    assert len(fetched) == len(set(fetched)) == 4

    export_checkpoint(replace(checkpoint, record=Record(fusion="fid")), model)
    files = locate(model)
    assert Record.from_files(files).fusion == "fid"
    export_checkpoint(checkpoint, model)
    with pytest.raises(InputError, match="changed while it was read"):
        files.find("model.safetensors")


@pytest.mark.parametrize("stop", ["model.safetensors", "config.json"])
def test_half_an_upload_never_loads_and_can_be_redone(stop, model, checkpoint, monkeypatch):
    def interrupt(name):
        if name == stop:
            raise KeyboardInterrupt

    for target in (model, f"{model}-new"):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            spy(patch, "put_file", interrupt)
            export_checkpoint(checkpoint, target)
        with pytest.raises(InputError, match="no model at"):
            load_checkpoint(target)
        export_checkpoint(checkpoint, target)
        assert locate(target).find("config.json")


def test_an_export_deletes_nothing_else(model, bucket, checkpoint):
    (as_path(model) / "notes.txt").touch()
    for target in (model, bucket):
        with pytest.raises(InputError, match="would delete"):
            export_checkpoint(checkpoint, target)


def test_evaluate_resumes_and_reports(model, bucket, checkpoint, tmp_path, monkeypatch):
    stores.small_store(tmp_path, checkpoint.tokenizer)
    command = (
        f"evaluate --model {model} --store {tmp_path} --no-build --tasks few --fusion fid "
        f"--shots 2 --dtype float32 --output {bucket}/out --seeds"
    ).split()
    assert main([*command, "0"]) == 0
    added, add = [], ResultFolder.add
    monkeypatch.setattr(ResultFolder, "add", lambda *a: added.append(a[2].cell.seed) or add(*a))
    assert main([*command, "0,1"]) == 0
    assert added == [1]
    assert main(["report", f"{bucket}/out"]) == 0
    assert len(as_path(f"{bucket}/out/results.csv").read_text().splitlines()) == 3
    assert model in as_path(f"{bucket}/out/report.html").read_text()


def test_predictions_and_classifiers(model, bucket, tmp_path, capsys):
    rows, saved, out = tmp_path / "rows.csv", f"{bucket}/saved", f"{bucket}/out.jsonl"
    rows.write_text("text,label\nGreat,good\nAwful,bad\n")
    fitted = FewShotClassifier(model, fusion="zero-shot", dtype="float32")
    fitted.fit(["Great", "Awful"], ["good", "bad"]).save(saved)
    assert FewShotClassifier.load(saved, dtype="float32").model == model
    command = f"predict --classifier {saved} --queries {rows} --dtype float32 --output".split()
    assert main([*command, out]) == 0
    assert json.loads(as_path(out).read_text().splitlines()[1])["text"] == "Awful"
    assert main([*command, saved]) == 1
    assert "named twice" in capsys.readouterr().err


def test_a_refusal_is_one_line(bucket, monkeypatch, capsys):
    def refuse(*_, **__):
        raise Exception("no credentials\nand much more")

    for method in ("exists", "ls"):
        monkeypatch.setattr(MemoryFileSystem, method, refuse)
    for command in (
        "report",
        "predict --queries q.csv --classifier",
        "evaluate --output o --model",
    ):
        assert main([*command.split(), f"{bucket}/x"]) == 1
        said = [one for one in capsys.readouterr().err.splitlines() if "Running on" not in one]
        assert said == [f"error: cannot use {bucket}/x: no credentials"]
