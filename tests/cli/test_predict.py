import argparse
import inspect
import json
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path
from resource import RLIMIT_FSIZE

import numpy as np
import pyarrow.parquet as pq
import pytest

from fidicl_jax import FewShotClassifier, predict_file
from fidicl_jax.cli.main import main
from fidicl_jax.cli.predict import add_arguments
from fidicl_jax.io.outputs import claimed
from fidicl_jax.predict import storage
from fidicl_jax.predict.journal import Journal
from tests.oracle import Oracle

SHOTS = [("I love it", "good"), ("Great", "good"), ("I hate it", "bad"), ("Awful", "bad")]
FILES = "--support s.csv --queries q.csv"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("s.csv").write_text("text,label\n" + "".join(f"{x},{y}\n" for x, y in SHOTS))
    Path("q.csv").write_text("id,text,label\n01,I love it!,Good \n02,,bad\n03,Awful.,good\n")


@pytest.fixture
def predict(tiny_folder, capsys):
    def run(flags, *more, status=0):
        model = ["--model", str(tiny_folder), "--dtype", "float32"]
        assert main(["predict", *model, *flags.split(), *more]) == status
        return capsys.readouterr()

    return run


def rows(name="out.jsonl"):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def write_rows(name, *rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def test_rows_keep_their_order_and_columns(predict):
    out, err = predict(f"{FILES} --output out.jsonl")
    first, empty, last = rows()
    assert list(first) == [
        "id",
        "text",
        "label",
        "prediction",
        "scores",
        "probabilities",
        "confidence",
        "runner_up",
        "reason",
    ]
    assert [row["id"] for row in rows()] == ["01", "02", "03"]
    assert (first["prediction"], empty["prediction"], last["prediction"]) == ("good", None, "bad")
    assert sum(first["probabilities"].values()) == pytest.approx(1)
    assert "Accuracy: 50.0% (1 of 2" in out
    assert "Using the readout" in err
    assert "1 of 3 queries have no text" in err


def test_a_named_method_gives_its_own_scores(predict, tiny_folder):
    Path("template.j2").write_text("Review: {{ text }}\nVerdict?")
    _, err = predict(
        f"{FILES} --output out.jsonl --fusion fid --layout paper --template template.j2"
    )
    shots = [(f"Review: {x} Verdict?", y) for x, y in SHOTS]
    expected = Oracle(tiny_folder).passes(
        "fid", shots, "Review: I love it! Verdict?", ["bad", "good"]
    )
    np.testing.assert_allclose(list(rows()[0]["scores"].values()), expected[0], atol=1e-3)
    assert "warning" in err and "not trained for fid" in err


def test_queries_that_are_shots_are_left_out_of_the_accuracy(predict):
    out, err = predict("--support s.csv --queries s.csv")
    assert "Accuracy" not in out and "4 of 4 rows are also shots" in err
    Path("q.csv").write_text("text,label\nGreat,good\nAwful,good\nFine,good\n")
    out, err = predict(FILES)
    assert "of 1 labelled rows" in out and "2 of 3 rows are also shots" in err
    assert "of 3 labelled rows" in predict(f"{FILES} --fusion zero-shot").out


@pytest.mark.parametrize(
    ("labels", "scored", "said"),
    [
        (["-1", "-1"], None, "2 of 2 rows have the label -1"),
        (["-1.0", "good"], "of 1 labelled", "1 of 2 rows have the label -1"),
        (["0", "1"], None, "there is no accuracy to give"),
        (["fair", "good"], "of 2 labelled", "they count as wrong"),
    ],
)
def test_labels_that_are_no_class(predict, labels, scored, said):
    Path("q.csv").write_text("text,label\nFine,{}\nPoor,{}\n".format(*labels))
    out, err = predict(FILES)
    assert said in err
    assert scored in out if scored else "Accuracy" not in out


def test_minus_one_is_scored_where_it_is_a_class(predict):
    Path("s.csv").write_text("text,label\nGreat,1\nAwful,-1\n")
    Path("q.csv").write_text("text,label\nFine,-1\nPoor,-1\n")
    assert "of 2 labelled rows" in predict(FILES).out


@pytest.mark.parametrize("flag", ["--output", "--save-classifier"])
def test_a_second_writer_is_refused_before_it_loads_a_model(predict, tmp_path, flag):
    before = set(tmp_path.iterdir())
    with claimed(Path("out.jsonl")):
        _, err = predict(f"{FILES} {flag} ./out.jsonl --model ./absent", status=1)
    assert "another command is writing" in err
    assert set(tmp_path.iterdir()) == before


def test_outputs_with_long_names_never_meet(predict):
    first, second = (Path("x" * 200 + f"{n}.jsonl") for n in (1, 2))
    journal = Journal(first, b"").path
    journal.write_text("the first command's rows")
    with claimed(first):
        predict(f"{FILES} --output {second}")
    assert len(rows(second)) == 3 and journal.read_text() == "the first command's rows"


@pytest.mark.parametrize("flag", ["--output out.jsonl", "--save-classifier out.jsonl"])
def test_a_full_disk_is_named(predict, flag):
    predict(FILES)  # so that all is compiled and imported
    Path("out.jsonl").write_text("earlier")
    limit, handler = resource.getrlimit(RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(RLIMIT_FSIZE, (0, limit[1]))
    try:
        _, err = predict(f"{FILES} {flag}", status=1)
    finally:
        resource.setrlimit(RLIMIT_FSIZE, limit)
        signal.signal(signal.SIGXFSZ, handler)
    assert "out.jsonl" in err.splitlines()[-1] and "too large" in err
    assert Path("out.jsonl").read_text() == "earlier"


def test_one_cpu_device_gives_the_scores_of_several(predict, tiny_folder):
    """A laptop has one device, and takes its own path: unrolled layers, two batches at once."""
    write_rows("q.jsonl", *({"text": "fine " * (n % 37) + str(n)} for n in range(400)))
    for fusion in ("readout", "fid"):
        job = f"--support s.csv --queries q.jsonl --fusion {fusion}"
        predict(f"{job} --output out.jsonl")
        flags = f"{job} --output one.jsonl --model {tiny_folder} --dtype float32".split()
        one = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
        subprocess.run([sys.executable, "-m", "fidicl_jax", "predict", *flags], env=one, check=True)
        expected = [pytest.approx(row["scores"], abs=1e-3) for row in rows()]
        assert [row["scores"] for row in rows("one.jsonl")] == expected


def test_limit_and_top(predict):
    predict(f"{FILES} --output out.jsonl --limit 1 --top 1")
    (row,) = rows()
    assert list(row["scores"]) == list(row["probabilities"]) == [row["prediction"]]


def test_the_table_shows_text_as_text(predict):
    write_rows("q.jsonl", {"text": "[red]a\x1b[2J\nb"})
    out, _ = predict("--support s.csv --queries q.jsonl")
    assert out.splitlines()[2].startswith("[red]a [2J b")


def test_a_saved_classifier_stands_in_for_the_support(predict):
    predict(f"{FILES} --output out.jsonl --save-classifier saved")
    predict("--classifier saved --queries q.csv --output again.jsonl")
    assert rows("again.jsonl") == rows()


def test_queries_follow_the_supports_column_names(predict):
    Path("s.csv").write_text("review,target,label\nfine,x,good\npoor,y,bad\n")
    Path("q.csv").write_text("review,target\nfine,x\n")
    predict("--support s.csv --text-column review --save-classifier saved")
    assert "Accuracy" not in predict("--classifier saved --queries q.csv").out


def test_rows_can_have_their_own_choices(predict):
    own = [["good", "BAD"], ["red", "green", "blue"], None]
    write_rows("q.jsonl", *({"input": "I love it", "choices": choices} for choices in own))
    _, err = predict("--support s.csv --queries q.jsonl --output out.jsonl")
    reordered, other, default = (row["scores"] for row in rows())
    assert reordered == pytest.approx({"good": default["good"], "BAD": default["bad"]}, abs=1e-4)
    assert list(other) == own[1]
    assert "1 of 3 queries have choices that are not" in err


def test_multiple_choice_shots_and_no_shots(predict):
    write_rows(
        "s.jsonl",
        {"input": "The sky is", "target": "blue", "choices": ["blue", "loud"]},
        {"input": "Fire is", "target": "hot", "choices": ["wet", "hot"]},
    )
    assert "Using zero-shot" in predict("--support s.jsonl --queries s.jsonl").err
    assert "has no choices" in predict("--support s.jsonl --queries q.csv", status=1).err
    assert "there are no shots" in predict("--choices good,bad --queries q.csv").err


@pytest.mark.parametrize(
    ("support", "flags", "cause"),
    [
        (None, "--support absent.csv", "absent.csv: no such file"),
        ("body,label\nhi,a\n", "", "no column 'text'"),
        ("text,label\n", "", "no rows"),
        ("text,label\nhi,a\nho,A\n", "", "single label"),
        ("text,label\nhi,好\nho,坏\n", "--fusion zero-shot", "tokenise alike"),
        (None, "--choices good,,bad", "choice 2 is empty"),
        (None, "--choices good,fair", "'bad' is not among the choices"),
        (None, "--template {{text", "template is broken"),
        (None, "--template {{txt}}", "no column 'txt'"),
        (None, "--template {{text}}{{label}}", "reads the label column"),
        (None, "--template absent.j2", "is no file"),
        (None, "--model ./absent", "absent"),
        (None, "--dtype float16", "overflow"),
        (None, "--fusion fdi", "did you mean fid"),
        (None, "--threshold 2", "from 0 to 1"),
        (None, "--priors good=1", "no share for 'bad'"),
        (None, "--priors good=1,bda=1", "did you mean bad"),
        (None, "--priors good=1,bad=0", "above 0"),
        (None, "--explain --fusion fid", "only the readout"),
        (None, "--multi-label --fusion fid", "one label a row"),
        ("text,label\nhi,[a b]\n", "--multi-label", "line 2: labels must be like"),
        (None, "--add s.csv", "name one with --classifier"),
        (None, "--descriptions s.csv", "no column 'description'"),
        (None, "--gin.TFew.steps=3", "only for --fusion"),
        (None, "--fusion t-few --gin.TFew.steps=0", "TFew.steps must be"),
        (None, "--output q.csv", "named twice"),
        (None, "--save-classifier ./out.csv", "named twice"),
        (None, "--output=", "a folder, not a file"),
        (None, "--classifier saved", "cannot change a saved classifier"),
    ],
)
def test_bad_input_gets_one_line_and_loses_nothing(predict, support, flags, cause):
    if support:
        Path("s.csv").write_text(support, encoding="utf-8")
    Path("out.csv").write_text("earlier")
    _, err = predict(f"{FILES} --output out.csv {flags}", status=1)
    assert err.splitlines()[-1].startswith("error: ")
    assert cause in err.splitlines()[-1]
    assert Path("out.csv").read_text() == "earlier"


def test_a_killed_run_leaves_the_earlier_output_and_resumes(predict, tiny_folder, tmp_path):
    write_rows("q.jsonl", *({"text": f"{n} " + "word " * 100} for n in range(20_000)))
    Path("out.jsonl").write_text("earlier")
    before, journal = set(tmp_path.iterdir()), Path(".out.jsonl.fidicl-resume")
    job = "--choices a,b --queries q.jsonl --output out.jsonl"
    flags = f"{job} --model {tiny_folder} --dtype float32".split()
    with subprocess.Popen([sys.executable, "-m", "fidicl_jax", "predict", *flags]) as run:
        while not (journal.exists() and journal.stat().st_size > 3000) and run.poll() is None:
            time.sleep(0.02)
        run.kill()
    assert run.returncode == -signal.SIGKILL
    assert Path("out.jsonl").read_text() == "earlier"

    lines = journal.read_bytes().splitlines(keepends=True)
    journal.write_bytes(b"".join(lines[:9]) + lines[9][:-5])
    assert "Resuming: 9 of 12 rows" in predict(f"{job} --limit 12").err
    assert set(tmp_path.iterdir()) == before
    resumed = [row["scores"] for row in rows()]
    assert "Resuming" not in predict(f"{job} --limit 12").err
    assert resumed == [pytest.approx(row["scores"], abs=1e-4) for row in rows()]

    journal.write_bytes(b"".join(lines))
    assert "Resuming" not in predict(f"{job} --limit 12 --top 1").err
    journal.write_bytes(b"".join(lines))
    Path("q.jsonl").write_text(Path("q.jsonl").read_text().replace('"3 word', '"new word'))
    assert "Resuming: 3 of 12 rows" in predict(f"{job} --limit 12").err


def test_every_flag_reaches_the_library_call():
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    flags = set(vars(parser.parse_args([]))) - {"module", "gin_file"}
    arguments = set(inspect.signature(predict_file).parameters)
    assert flags == arguments - {"tuning", "on_row", "progress"}


def test_threshold_explanation_and_self_check(predict):
    out, err = predict(f"{FILES} --output out.jsonl --threshold 1 --explain 2")
    first, empty, _ = rows()
    assert first["prediction"] is None and first["probabilities"] and not empty["explanation"]
    assert [shot["text"] for shot in first["explanation"]][:1] == ["I love it"]
    assert "Abstained on 2 of 2" in err and "Self-check" in err and "Accuracy: 0.0%" in out
    assert "shot 1: I love it" in predict(f"{FILES} --explain").out


@pytest.mark.parametrize("cell", ['"a, b"', "b;A", "a|b", "\"['a', 'b']\""])
def test_several_labels_a_row(predict, cell):
    Path("s.csv").write_text(f"text,label\none,a\ntwo,b\nboth of them,{cell}\nneither,\n")
    predict("--support s.csv --multi-label --save-classifier saved")
    Path("q.csv").write_text(Path("s.csv").read_text().replace("them", "them."))
    out, err = predict("--classifier saved --queries q.csv --output out.parquet")
    predicted = pq.read_table("out.parquet")["prediction"].to_pylist()
    assert list(map(sorted, predicted)) == [["a"], ["b"], ["a", "b"], []]
    assert "Accuracy: 100.0% (1 of 1" in out and "3 of 4 rows are also shots" in err


def test_shots_and_descriptions_go_into_a_saved_classifier(predict):
    Path("d.csv").write_text("label,description\nGood,praise\n")
    Path("more.csv").write_text("text,label\nSo so,fair\nNot bad,fair\n")
    predict("--support s.csv --descriptions d.csv --save-classifier saved")
    add = "--classifier saved --add more.csv --save-classifier saved --priors good=1,bad=1,fair=1"
    predict(add)
    assert "Skipping 2 shots" in predict(add).err
    predict("--classifier saved --queries more.csv --output out.jsonl")
    assert [row["prediction"] for row in rows()] == ["fair", "fair"]
    assert storage.read_classifier(Path("saved")).prompt.wording == {"good": "praise"}


def test_the_second_run_compiles_nothing(tiny_folder, tmp_path):
    def compiled():
        flags = f"-m fidicl_jax predict {FILES} --model {tiny_folder}".split()
        cache = {"FIDICL_CACHE_DIR": str(tmp_path / "cache")}
        subprocess.run([sys.executable, *flags], env=os.environ | cache, check=True)
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob("cache/compiled/*-cache")}

    first = compiled()
    assert first and compiled() == first


def test_demo(tiny_folder, capsys):
    assert main(["demo", "--model", str(tiny_folder)]) == 0
    out = capsys.readouterr().out
    assert "model-labelled" in out and "Accuracy" in out and "speed of concatenation" in out


def test_adding_shots_keeps_numbers_as_numbers(predict, tiny_folder):
    FewShotClassifier(tiny_folder).fit([text for text, _ in SHOTS], [1, 1, 0, 0]).save("saved")
    Path("more.csv").write_text("text,label\nFine,1\n")
    predict("--classifier saved --add more.csv --save-classifier saved")
    assert FewShotClassifier.load("saved").classes_.tolist() == [0, 1]
