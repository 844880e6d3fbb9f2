"""Tasks as text files."""

import json
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import fidicl_jax as fi
from fidicl_jax.cli.main import main

MODULE = """
import seqio
from fidicl_jax.tasks import add_task

template = "Review: {{ text }} ||| {{ label }}"
files = {"train": "in.jsonl", "validation": "in.jsonl"}
add_task("export_a", template=template, choices=["bad", "good"], **files)
add_task("export_b", template="{{ text }} ||| {{ text }}", train="in.jsonl")
seqio.MixtureRegistry.add("export_both", ["export_a", "export_b"], default_rate=1)
"""
TEXTS = ["=1+1", "two\nlines\u2028here", "007", "hidden"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FIDICL_DATA_DIR", "mirror")
    Path("mirror/raw/glue/sst2").mkdir(parents=True)
    rows = [{"sentence": f"line {i}", "label": ["bad", "good"][i % 2]} for i in range(20)]
    save("mirror/raw/glue/sst2/train.jsonl", rows)
    labels = ["good", "bad", "good", None]
    save("in.jsonl", [{"text": t, "label": x} for t, x in zip(TEXTS, labels, strict=True)])
    Path("mine.py").write_text(MODULE)


def save(name, rows):
    Path(name).write_text("\n".join(map(json.dumps, rows)))


def read(name):
    return list(map(json.loads, Path(name).read_text().splitlines()))


def export(flags):
    return main(["tasks", "export", "--module", "mine.py", *flags.split()])


def test_both_formats_hold_every_example_of_a_mixture_once(capsys):
    for name in ("out.jsonl", "out.parquet"):
        assert export(f"export_both export_a --output {name}") == 0
        assert capsys.readouterr().out == f"{name}: 2 tasks, 9 examples\n"
    rows = read("out.jsonl")
    assert rows == pq.read_table("out.parquet").to_pylist()
    assert rows[4] == {
        **{"task": "export_a", "dataset": "export_a", "template": "own", "split": "validation"},
        **{"row": 1, "input": f"Review: {TEXTS[1]}", "target": "bad", "choices": ["bad", "good"]},
    }
    assert [(row["target"], row["choices"]) for row in rows[6:]] == [(t, []) for t in TEXTS[:3]]


def test_a_split_leaves_out_the_tasks_that_lack_it(capsys):
    assert export("export_both --split validation --output out.jsonl") == 0
    assert "1 of the 2 tasks have no validation split" in capsys.readouterr().err
    assert {(row["task"], row["split"]) for row in read("out.jsonl")} == {
        ("export_a", "validation")
    }


def test_a_call_caps_train_and_may_skip_absent_tasks(monkeypatch):
    monkeypatch.delenv("FIDICL_DATA_DIR")
    names, options = (
        ["tasksource_glue_sst2", "tasksource_sciq"],
        {"data_dir": "mirror", "max_rows": 1},
    )
    with pytest.raises(fi.InputError, match=r"absent: tasksource_sciq .* --skip-absent"):
        fi.export_tasks(names, "out.jsonl", **options)
    assert not Path("out.jsonl").exists()
    with pytest.warns(fi.FidiclWarning, match="absent: tasksource_sciq"):
        assert fi.export_tasks(names, "out.jsonl", skip_absent=True, **options) == {names[0]: 3}
    assert [row["split"] for row in read("out.jsonl")] == ["train", "validation", "validation"]


def test_a_gin_task_that_fails_half_way_leaves_the_old_file():
    Path("task.gin").write_text(
        "Data.own_tasks = [@Task()]\nTask.name = 'export_c'\nTask.train = 'in.jsonl'\n"
        "Task.template = '{{ text }} ||| {{ label }}'\nTask.choices = ['good', 'other']"
    )
    Path("out.parquet").write_text("old")
    with pytest.raises(fi.InputError, match="export_c, train: row 2: the target 'bad'"):
        fi.export_tasks("export_c", "out.parquet", config="task.gin")
    assert Path("out.parquet").read_text() == "old"
    assert not list(Path().glob(".*fidicl*"))


def test_no_file_is_replaced_if_a_tasks_inputs_are_unknown(capsys):
    options = "'dataset_name': 'json', 'load_dataset_kwargs': {'data_files': 'other.jsonl'}"
    Path("mine.py").write_text(
        "from fidicl_jax.tasks import add_task\n"
        f"add_task('export_d', dataset='json', annotation={{'type': 'Classification', {options}}})"
    )
    Path("other.jsonl").touch()
    assert export("export_d --output other.jsonl") == 1
    assert "export_d may read it" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("export_a --output in.jsonl", "named twice"),
        ("tasksource_glue_sst2 --output mirror/raw/glue/sst2/train.jsonl", "which tasks read"),
        ("export_a --output out.csv", "must end in .jsonl"),
        ("export_a --output none/out.jsonl", "does not exist"),
        ("export_a --split trian --output out.jsonl", "did you mean train"),
        ("export_bot --output out.jsonl", "did you mean export_both"),
        ("tasksource_sciq --skip-absent --output out.jsonl", "absent: tasksource_sciq"),
    ],
)
def test_refusals_write_nothing(capsys, flags, message):
    before = {path: path.read_bytes() for path in Path().rglob("*.jsonl")}
    assert export(flags) == 1
    assert message in " ".join(capsys.readouterr().err.split())
    assert {path: path.read_bytes() for path in Path().rglob("*.jsonl")} == before
