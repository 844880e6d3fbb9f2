"""A user's task with several templates, a test split and metrics, from training to its report."""

import csv
import json
import shutil
import warnings
from pathlib import Path
from statistics import fmean

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pytest
import seqio
from sklearn.metrics import f1_score, recall_score

import fidicl_jax as fi
from fidicl_jax import FidiclWarning, InputError
from fidicl_jax.api.tasks import list_tasks
from fidicl_jax.cli.main import main
from fidicl_jax.data import metrics
from fidicl_jax.io import modules
from fidicl_jax.results.folder import COLUMNS, ResultFolder
from fidicl_jax.tasks import add_task, catalog

LABELS = ["red", "green", "blue"]
THINGS = {"red": "rose fire blood", "green": "leaf grass frog", "blue": "sky sea jeans"}
TEMPLATES = {
    "ask": "{{ text }} Which colour? ||| {{ label }}",
    "cloze form": "The colour of {{ text }} is ||| {{ label }}",
}
FILES = {"train": "train.csv", "validation": "validation.csv", "test": "test.csv"}
RUN = """
include "runs/smoke.gin"
Episodes.mixtures = {"colours": 1}
Episodes.shots = 2
Training.steps = 12
Training.save_every = 6
Validation.tasks = ["colours"]
Validation.every = 6
Validation.shots = 2
"""
TASK = f"""
Data.own_tasks = [@task/Task()]
task/Task.name = "colours"
task/Task.train = "train.csv"
task/Task.validation = "validation.csv"
task/Task.test = "test.csv"
task/Task.templates = {TEMPLATES}
task/Task.choices = {LABELS}
task/Task.metrics = ["macro-f1"]
"""
QUICK = {"fusion": "fid", "shots": 2, "seeds": 0}


def rows_of(split):
    count = {"train": 24, "validation": 9, "test": 14}[split]
    labels = [LABELS[index % 4 % 3] for index in range(count)]  # unbalanced, so F1 is no accuracy
    return [
        {"text": f"{split} {THINGS[label].split()[index % 3]} {index}", "label": label}
        for index, label in enumerate(labels)
    ]


def write_files(folder):
    for split, name in FILES.items():
        pd.DataFrame(rows_of(split)).to_csv(folder / name, index=False)


def forget_tasks(but):
    modules.unload()
    for name in catalog.names() - but:
        seqio.TaskRegistry.remove(name)
        seqio.MixtureRegistry.remove(name)


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_files(tmp_path)
    before = catalog.names()
    yield
    forget_tasks(before)


def add_colours(**changes):
    given = {"templates": TEMPLATES, "choices": LABELS, "metrics": ["macro-f1"], **FILES}
    return add_task("colours", **given | changes)


def exported(name="colours"):
    fi.export_tasks(name, "rows.jsonl")
    return [json.loads(line) for line in Path("rows.jsonl").read_text().splitlines()]


def table(folder):
    with Path(folder, "results.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def version(path):
    return json.loads(Path(path).read_text())["format_version"]


def answers_by_template(results):
    """Yields each row of the table, with its queries' targets and answers as text."""
    queries = results.predictions().to_pylist()
    for row in results.to_arrow().to_pylist():
        own = [query for query in queries if query["template"] == row["template"]]
        if "answer" in own[0]:
            yield row, [q["target"] for q in own], [q["answer"] for q in own]
        else:
            yield row, *([q["choices"][q[key]] for q in own] for key in ("gold", "prediction"))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, before = tmp_path_factory.mktemp("trained"), catalog.names()
    write_files(folder)
    (folder / "run.gin").write_text(RUN)
    add_colours(**{split: folder / name for split, name in FILES.items()})
    run = fi.train(folder / "run.gin", folder / "work")
    forget_tasks(before)
    return run


def test_a_task_is_trained_and_evaluated_from_python(trained):
    add_colours()
    assert all(line["tasks"].keys() == {"colours"} for line in trained.metrics)
    with warnings.catch_warnings(action="error", category=FidiclWarning):
        results = fi.evaluate(trained.export, tasks="colours", split="test", output="out", **QUICK)
    found = list(answers_by_template(results))
    assert [(row["task"], row["template"]) for row, *_ in found] == [
        ("colours", name) for name in TEMPLATES
    ]
    for row, targets, answers in found:
        assert targets == [one["label"] for one in rows_of("test")]
        assert row["macro-f1"] == pytest.approx(f1_score(targets, answers, average="macro"))
        assert row["accuracy"] == pytest.approx(np.mean(np.equal(targets, answers)))
    assert list(table("out")[0]) == [*COLUMNS, "macro-f1"]
    assert fi.load_results("out").to_arrow() == results.to_arrow()
    assert version("out/run.json") == 2
    assert "macro-f1" in repr(results)


def test_the_rows_that_chose_the_checkpoint_get_a_warning(trained):
    add_colours()
    with pytest.warns(FidiclWarning, match="rows of colours chose the checkpoint.*--split test"):
        results = fi.evaluate(trained.export, tasks="colours", output="out", **QUICK)
    assert "chose the checkpoint" in ResultFolder(Path("out")).read_record().notes[0]
    # Validation went by the task's first metric, as a mean over its templates.
    best = max(line["tasks"]["colours"] for line in trained.validation)
    assert best == pytest.approx(results.to_pandas()["macro-f1"].mean())

    add_colours(test="validation.csv", validation="test.csv")
    with pytest.warns(FidiclWarning, match="chose the checkpoint"):
        fi.evaluate(trained.export, tasks="colours", split="test", **QUICK)
    with warnings.catch_warnings(action="error", category=FidiclWarning):
        fi.evaluate(trained.export, tasks="colours", **QUICK)


def test_new_templates_on_other_rows_or_metrics_do_not_join_a_folder(checkpoint):
    add_colours()
    fi.evaluate(checkpoint, tasks="colours", output="out", **QUICK)
    for changes, words in (({"validation": "test.csv"}, "rows"), ({"metrics": ()}, "metrics")):
        add_colours(templates={"new": TEMPLATES["ask"]}, **changes)
        with pytest.raises(InputError, match=f"{words} of colours"):
            fi.evaluate(checkpoint, tasks="colours", output="out", **QUICK)


def test_a_hub_split_that_is_named_for_the_test_has_no_other_role():
    task = add_task("colours", dataset="some/set", template=TEMPLATES["ask"], test="validation")
    assert task.source.hub_splits == {"train": "train", "test": "validation"}


def test_an_undefined_metric_counts_as_zero():
    with pytest.warns(FidiclWarning, match="undefined"):
        assert metrics.Metric("r", lambda *_: np.nan).by_query("ab", "aa", [0, 1]) == [0, 0]


def test_label_f1_is_scikit_learns_over_samples():
    targets, answers = ["C++; A", "A", "billing issue"], ["C#; a", "A; C#", "delivery issue"]
    truth = [[1, 1, 0, 0, 0], [0, 1, 0, 0, 0], [0, 0, 0, 1, 0]]
    given = [[0, 1, 1, 0, 0], [0, 1, 1, 0, 0], [0, 0, 0, 0, 1]]
    wanted = f1_score(truth, given, average="samples")
    assert metrics.measure("label-f1", answers, targets) == pytest.approx(wanted)


def test_the_commands_give_pythons_numbers(trained, capsys):
    Path("run.gin").write_text(RUN + TASK)
    assert main(["train", "--gin_file", "run.gin", "--workdir", "work"]) == 0
    assert fi.TrainingRun(Path("work")).validation == trained.validation
    flags = "--tasks colours --split test --fusion fid --shots 2 --seeds 0 --output out"
    assert (
        main(["evaluate", "--gin_file", "run.gin", "--model", "work/export", *flags.split()]) == 0
    )
    assert "chose the" not in capsys.readouterr().err
    add_colours()
    fi.evaluate(trained.export, tasks="colours", split="test", output="python", **QUICK)
    ours, theirs = ([row | {"model": ""} for row in table(name)] for name in ("out", "python"))
    assert len(ours) == 2 and ours == theirs


@pytest.mark.parametrize(
    ("changes", "score"), [({}, "macro-f1"), ({"choices": None, "metrics": ()}, "exact-match")]
)
def test_the_report_gives_the_tasks_first_metric(trained, capsys, changes, score):
    add_colours(**changes)
    results = fi.evaluate(trained.export, tasks="colours", split="test", output="out", **QUICK)
    mean = f"{100 * results.to_pandas()[score].mean():.1f}"
    assert main(["report", "out"]) == 0
    for text in (capsys.readouterr().out, fi.write_report("out").read_text()):
        assert score in text.lower() and mean in text


@pytest.mark.parametrize("form", [pd.DataFrame, pl.DataFrame, datasets.Dataset.from_list, list])
def test_rows_in_memory_give_the_files_examples(form):
    add_colours()
    expected = exported()
    assert len(expected) == 2 * (24 + 9 + 14)
    add_colours(**{split: form(rows_of(split)) for split in FILES})
    assert exported() == expected


def test_a_frame_is_read_as_it_looks():
    frame = pd.DataFrame(rows_of("train")).astype({"label": "category"}).iloc[[5, 0, 2]]
    frame.loc[0, "label"] = np.nan
    add_task("colours", template=TEMPLATES["ask"], choices=LABELS, train=frame)
    frame.loc[5, "label"] = "blue"
    assert [(row["row"], row["target"]) for row in exported()] == [(0, "green"), (2, "blue")]


def test_a_datasets_object_keeps_its_splits_order_and_class_names():
    def encoded(split):
        return datasets.Dataset.from_list(rows_of(split)).cast_column(
            "label", datasets.ClassLabel(names=LABELS)
        )

    def sizes():
        return pd.DataFrame(exported())["split"].value_counts().to_dict()

    whole = datasets.DatasetDict({split: encoded(split) for split in FILES})
    by_number = {"template": "{{ text }} ||| {{ answer_choices[label] }}", "choices": LABELS}
    add_task("colours", dataset=whole, **by_number)
    assert sizes() == {"train": 24, "validation": 9, "test": 14}
    add_task("colours", dataset=whole, test="validation", **by_number)
    assert sizes() == {"train": 24, "test": 9}
    add_task("colours", dataset=whole, train="train", validation=datasets.Split.TEST, **by_number)
    assert sizes() == {"train": 24, "validation": 14}

    annotation = {"type": "Classification", "sentence1": "text", "labels": "label"}
    for how in (by_number, {"annotation": annotation}):
        add_task("colours", train=whole["train"], test=whole["test"].select([2, 1]), **how)
        assert [row["target"] for row in exported() if row["split"] == "test"] == ["blue", "green"]


def test_a_template_may_have_choices_of_its_own():
    own = {"template": "{{ text }} ||| {{ label == 'red' }}", "choices": ["True", "False"]}
    add_colours(templates={"ask": TEMPLATES["ask"], "is red": own})
    found = {row["task"]: row["choices"] for row in exported()}
    assert found == {"colours:ask": LABELS, "colours:is_red": ["True", "False"]}


def test_a_task_that_is_added_again_leaves_no_template_behind():
    def names():
        return {name for name in list_tasks(fi.load_config()) if name.startswith("colours")}

    add_colours()
    add_colours(templates={"other": TEMPLATES["ask"]})
    assert names() == {"colours:other"}
    Path("task.gin").write_text(TASK)
    assert "colours:ask" in list_tasks(fi.load_config("task.gin"))
    assert names() == {"colours:other"}
    add_colours(templates=None, template=TEMPLATES["ask"])
    assert names() == {"colours"}


def test_the_metrics_are_those_of_t5():
    theirs = pytest.importorskip("t5.evaluation.metrics")
    targets = ["The cat sat.", "a red, red rose", "Paris", "one two three four", "it's 5", "no"]
    answers = ["cat sat", "Red red rose!", "paris, France", "four one two", "its 5", ""]
    squad = theirs.squad([[target] for target in targets], answers)
    assert 100 * metrics.measure("exact-match", answers, targets) == pytest.approx(squad["em"])
    assert 100 * metrics.measure("token-f1", answers, targets) == pytest.approx(squad["f1"])
    # t5 gives the median of a bootstrap, which is exact only for one pair.
    each = [theirs.rouge([t], [a], ["rougeL"]) for t, a in zip(targets, answers, strict=True)]
    ours = metrics.measure("rouge-l", answers, targets)
    assert 100 * ours == pytest.approx(fmean(one["rougeL"] for one in each))


@pytest.mark.parametrize("count", [1, 40, 450])
def test_the_values_of_a_metrics_queries_have_its_mean_and_its_error(count):
    rng = np.random.default_rng(0)
    targets, answers = (rng.choice(LABELS, count).tolist() for _ in range(2))
    f1 = metrics.find("", "macro-f1").by_query(targets, answers, range(count))
    assert fmean(f1) == pytest.approx(f1_score(targets, answers, average="macro"))
    opaque = metrics.Metric("share", lambda *pair: float(np.mean(np.equal(*pair))))
    values = opaque.by_query(targets, answers, range(count))
    assert np.std(values) == pytest.approx(np.equal(targets, answers).std(), rel=0.2)


def recall(targets, answers):
    return recall_score(targets, answers, average="macro")


def test_a_users_function_is_a_metric(checkpoint):
    add_colours(metrics=[recall, "sklearn.metrics:accuracy_score"])
    results = fi.evaluate(checkpoint, tasks="colours", output="out", **QUICK)
    for row, targets, answers in answers_by_template(results):
        assert row["recall"] == pytest.approx(recall(targets, answers))
        assert row["accuracy_score"] == pytest.approx(row["accuracy"])

    def changed(targets, answers):
        return 0.5

    changed.__name__ = "recall"
    for others in ([changed, "sklearn.metrics:accuracy_score"], ["macro-f1"], []):
        add_colours(metrics=others)
        with pytest.raises(InputError, match="the metrics of colours"):
            fi.evaluate(checkpoint, tasks="colours", output="out", **QUICK)


def test_a_modules_metric_serves_a_store_that_is_already_built(tiny_folder):
    Path("mine.py").write_text(
        "from fidicl_jax.tasks import add_task\n"
        "def reds(targets, answers):\n"
        "    return targets.count('red') / len(targets)\n"
        f"add_task('colours', templates={TEMPLATES}, choices={LABELS}, metrics=[reds], **{FILES})\n"
    )
    where = ["--model", str(tiny_folder), "--tasks", "colours", "--store", "store"]
    assert main(["tasks", "build", "--module", "mine.py", *where]) == 0
    modules.unload()
    command = ["evaluate", *where, "--no-build", "--fusion", "zero-shot", "--output", "out"]
    with pytest.raises(InputError, match=r"reds of colours .* with --module"):
        fi.evaluate(
            tiny_folder,
            tasks="colours",
            store="store",
            config=fi.load_config(bindings={"Evaluation.build": False}),
        )
    assert main([*command, "--module", "mine.py"]) == 0
    assert [float(row["reds"]) for row in table("out")] == pytest.approx([5 / 9] * 2)


def test_a_task_with_no_choices_is_evaluated_by_generation(trained):
    add_colours(choices=None, metrics=())
    config = fi.load_config(bindings={"Protocol.max_new_tokens": 4})
    arguments = {"tasks": "colours", "split": "test", "output": "out", "config": config, **QUICK}
    results = fi.evaluate(trained.export, **arguments)
    for row, targets, answers in answers_by_template(results):
        assert targets == [one["label"] for one in rows_of("test")]
        assert row["accuracy"] is None
        assert row["exact-match"] == pytest.approx(np.mean(np.equal(targets, answers)))
        assert row["rouge-l"] == pytest.approx(metrics.measure("rouge-l", answers, targets))
    assert results.to_pandas()["exact-match"].max() > 0
    assert fi.evaluate(trained.export, **arguments).to_arrow() == results.to_arrow()
    with pytest.raises(InputError, match="max_new_tokens"):
        fi.evaluate(trained.export, **arguments | {"config": None})


def test_generation_says_what_it_cuts_and_who_cannot_do_it(checkpoint, gpt2_folder):
    add_task("echo", template="{{ label }} ||| {{ text }}", **FILES)
    config = fi.load_config(bindings={"Protocol.max_new_tokens": 2})
    with pytest.warns(FidiclWarning, match="targets of echo are longer than the 2 tokens"):
        results = fi.evaluate(checkpoint, tasks="echo", shots=2, seeds=0, config=config)
    assert results.to_pandas()["fusion"].tolist() == ["readout"]
    config = config.override({"FineTune.steps": 1, "TFew.steps": 1})
    methods = ["concat", "ensemble", "finetune", "t-few"]
    with pytest.warns(FidiclWarning, match="t-few cannot generate"):
        results = fi.evaluate(
            checkpoint, tasks="echo", config=config, **QUICK | {"fusion": methods}
        )
    assert results.to_pandas()["fusion"].tolist() == methods[:3]
    with pytest.raises(InputError, match="fid cannot generate"):
        fi.evaluate(gpt2_folder, tasks="echo", **QUICK)


def test_a_folder_of_accuracies_keeps_its_columns_and_its_version(checkpoint):
    add_colours(metrics=(), test=None)
    fi.evaluate(checkpoint, tasks="colours", output="out", **QUICK)
    assert tuple(table("out")[0]) == COLUMNS
    assert {version(path) for path in Path("out").rglob("*.json")} == {1}

    add_colours(metrics=["accuracy"])  # neither this nor the new split orphans a result
    fi.evaluate(checkpoint, tasks="colours", output="out", **QUICK)
    assert tuple(table("out")[0]) == COLUMNS
    with pytest.raises(InputError, match="split"):
        fi.evaluate(checkpoint, tasks="colours", split="test", output="out", **QUICK)
    add_colours()
    with pytest.raises(InputError, match="the metrics of colours"):
        fi.evaluate(checkpoint, tasks="colours", output="out", **QUICK)

    add_task("more", template=TEMPLATES["ask"], choices=LABELS, metrics=["macro-f1"], **FILES)
    fi.evaluate(checkpoint, tasks="more", output="out", **QUICK)
    assert [bool(row["macro-f1"]) for row in table("out")] == [False, False, True]


def test_a_folder_keeps_a_sample_of_the_text_which_may_be_deleted(checkpoint):
    add_colours()
    fi.evaluate(checkpoint, tasks="colours", output="out", **QUICK)
    sample, _ = ResultFolder(Path("out")).samples()
    texts = {query.row: (query.text, query.target) for query in sample.queries}
    assert len(texts) == 9 and texts[1] == ("validation grass 1 Which colour?", "green")
    assert sample.majority == pytest.approx({"accuracy": 5 / 9, "macro-f1": 10 / 14 / 3})
    shutil.rmtree("out/queries")
    assert len(fi.load_results("out").to_arrow()) == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"metrics": ["macro_f1"]}, "unknown metric .*macro-f1"),
        ({"metrics": "macro-f1"}, "must be a list"),
        ({"metrics": [recall, "other:recall"]}, "have the same name"),
        ({"templates": None, "template": list(TEMPLATES.values())}, "for several, give templates="),
        ({"templates": list(TEMPLATES.values())}, "a dictionary of names and templates"),
        ({"template": TEMPLATES["ask"]}, "needs either"),
        ({"templates": {"a": "{{ text }}"}}, r"template .a. of colours needs \|\|\|"),
        ({"templates": {"a": {"jinja": "a ||| b"}}}, "a dictionary of template and choices"),
        ({"templates": {"a b": "a ||| b", "a-b": "a ||| b"}}, "both be the task colours:a_b"),
        ({"test": "train.csv"}, "are its training rows"),
        ({"test": []}, "colours, test, has no rows"),
        ({"train": 3}, "must be a file, a data frame"),
        ({"train": pd.DataFrame({"label": [1, "a"]})}, "one type in each column"),
        ({"train": datasets.DatasetDict()}, "has several splits"),
        ({"dataset": pd.DataFrame(rows_of("test"))}, "a Hub name or a DatasetDict"),
        ({"dataset": "some/set", "train": rows_of("test")}, "name its splits"),
        ({"dataset": datasets.DatasetDict(a=datasets.Dataset.from_dict({}))}, "unknown split"),
    ],
)
def test_bad_arguments_are_refused(changes, message):
    with pytest.raises(InputError, match=message):
        add_colours(**changes)
    assert "colours" not in catalog.names()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('task/Task.metrics = ["f1"]', "unknown metric"),
        ('task/Task.template = ["a ||| b", "c ||| d"]', "for several, give templates="),
        ('Protocol.split = "train"', "unknown split"),
    ],
)
def test_bad_gin_is_refused_as_it_is_read(line, message):
    Path("task.gin").write_text(TASK + line)
    with pytest.raises(InputError, match=message):
        fi.load_config("task.gin")


def shots(targets, answers):
    return 1.0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"metrics": ["absent.module:score"]}, "cannot be imported"),
        ({"metrics": [lambda targets, answers: 100]}, "from -1 to 1, not 100"),
        ({"metrics": [f1_score]}, "the metric f1_score failed.*multiclass"),
        ({"metrics": [shots]}, "a column shots already"),
        ({"test": None}, "no test split"),
        ({"test": [{"text": "rose", "label": -1}]}, "no row|no labelled"),
    ],
)
def test_what_cannot_be_scored_is_refused_before_any_scoring(checkpoint, changes, message):
    add_colours(**changes)
    with pytest.raises(InputError, match=message):
        fi.evaluate(checkpoint, tasks="colours", split="test", output="out", **QUICK)
    assert not list(Path("out").rglob("*.json"))
