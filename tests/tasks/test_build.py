"""Users' own tasks, from the file to the store to the command."""

import csv
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import seqio
import tensorflow as tf

from fidicl_jax import FidiclWarning, InputError
from fidicl_jax.cli.main import main
from fidicl_jax.data.store import Store
from fidicl_jax.io import modules, progress
from fidicl_jax.tasks import add_task, registry
from fidicl_jax.tasks.build import build
from fidicl_jax.tasks.own import TemplatedSource

TEMPLATE = "Review: {{ text }} ||| {{ label }}"


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FIDICL_DATA_DIR", "")
    for name, numbers in (("train", range(30)), ("valid", range(30, 36))):
        rows = "".join(f"meal {n};{['Bad', 'good'][n % 2]}\n" for n in numbers)
        Path(f"{name}.csv").write_text(f"Text;Label\n{rows}")
    before = set(seqio.TaskRegistry.names())
    yield
    modules.unload()
    for name in set(seqio.TaskRegistry.names()) - before:
        seqio.TaskRegistry.remove(name)


@pytest.fixture
def store(tmp_path, checkpoint):
    return Store(tmp_path / "store", checkpoint.tokenizer)


@pytest.fixture
def rendered(monkeypatch):
    rows, render = [], TemplatedSource.render
    monkeypatch.setattr(
        TemplatedSource, "render", lambda s, row, rng: rows.append(row) or render(s, row, rng)
    )
    return rows


def own(name="reviews", **changes):
    options = {"template": TEMPLATE, "choices": ["bad", "good"], "train": "train.csv"}
    return add_task(name, **options | changes).name


def texts(store, name="reviews"):
    return [
        store.tokenizer.decode(one.input)
        for one in store.open(store.select(name).tasks[0], "train")
    ]


def contents(store):
    return {path.relative_to(store.root): path.read_bytes() for path in store.root.rglob("*.*")}


def test_rows_are_capped_before_rendering_and_never_built_twice(store, rendered):
    for _ in range(2):
        build(store, [own()], max_rows=5)
    assert len(rendered) == len(set(texts(store))) == 5


def test_a_change_never_reuses_stale_tokens(store):
    build(store, [own()])
    build(store, [own(template="Note: {{ text }} ||| {{ label }}")])
    assert texts(store)[0] == "Note: meal 0"
    Path("train.csv").write_text("text,label\nsoup,good\n")
    build(store, ["reviews"])
    assert texts(store) == ["Note: soup"]

    other = type(store.tokenizer)(store.tokenizer.model.replace("▁soup".encode(), "▁sOup".encode()))
    with pytest.raises(InputError, match="nothing built with this model's tokenizer"):
        Store(store.root, other).select("reviews")


def test_a_stopped_build_resumes_and_a_damaged_file_is_rebuilt(store, rendered, monkeypatch):
    names = [own(), own("second")]

    def stop(tasks, *_):
        yield next(tasks)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(progress, "track", stop)
        build(store, names)
    assert store.names() == []
    build(store, names)
    assert len(rendered) == 60

    whole = contents(store)
    next(store.root.rglob("*.arrow")).write_bytes(b"cut")
    with pytest.warns(FidiclWarning, match="was damaged"):
        build(Store(store.root, store.tokenizer), names)
    assert contents(store) == whole


def test_builds_at_once_and_in_workers_write_the_same_bytes(store, tmp_path):
    names = [own(), own("second")]
    alone = Store(tmp_path / "alone", store.tokenizer)
    build(alone, names)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda workers: build(store, names, workers=workers), [1, 1, 2]))
    assert contents(store) == contents(alone)


@pytest.mark.parametrize(
    ("file", "changes", "cause"),
    [
        ('{"text": "a", "label": -1}', {}, "all 1 have hidden labels"),
        ('{"text": "这是一个很长的例子这是一个很长的例子", "label": "good"}', {}, "does not know"),
        ('{"text": "a", "label": "fine"}', {}, "row 1: the target 'fine' is not among"),
        ('{"body": "a", "label": "good"}', {}, "no column 'text'"),
        ("{}", {"template": "{{ text }}"}, r"needs \|\|\|"),
    ],
)
def test_bad_tasks(store, file, changes, cause):
    Path("rows.jsonl").write_text(file, encoding="utf-8")
    with pytest.raises(InputError, match=cause):
        build(store, [own(train="rows.jsonl", **changes)])
    assert not list(store.root.rglob("*.arrow"))


def test_users_templates_are_plain_jinja_and_skip_hidden_labels(store):
    Path("rows.jsonl").write_text("".join(f'{{"text": "a", "y": {y}}}\n' for y in (1, -1, 0)))
    for target, expected in (("y == 1", [1, 0, 0]), ("answer_choices[y]", [1, 0])):
        template = "{{ text }} ||| {{ " + target + " }}"
        build(store, [own(train="rows.jsonl", template=template, choices=["False", "True"])])
        assert store.open(store.select("reviews").tasks[0], "train").gold.tolist() == expected


def test_choices_that_tokenise_alike_are_not_ranked(store):
    build(store, [own(template="{{ text }} ||| 是", choices=["是", "否"])])
    assert set(store.open(store.select("reviews").tasks[0], "train").gold) == {-1}


def test_a_build_keeps_its_own_version_of_a_task(store):
    build(store, [own()])
    build(Store(store.root, store.tokenizer), ["reviews"], max_rows=2)
    assert len(texts(store)) == 30


def test_an_existing_seqio_task(store):
    def rows(split, shuffle_files, seed=None):
        return tf.data.Dataset.from_tensor_slices({"inputs": ["one", "two"], "targets": ["a", "b"]})

    for name, keep_text in (("with_text", True), ("ids_only", False)):

        def tokenize(dataset, output_features, keep_text=keep_text):
            return seqio.preprocessors.tokenize(dataset, output_features, keep_text)

        steps = [tokenize, seqio.preprocessors.append_eos]
        seqio.TaskRegistry.add(
            name, seqio.FunctionDataSource(rows, ["train"]), registry.FEATURES, steps
        )
        build(store, [name])
        assert texts(store, name) == ["one", "two"]


GIN = f"""
Data.own_tasks = [@reviews/Task(), @annotated/Task()]
Task.train = "train.csv"
Task.validation = "valid.csv"
reviews/Task.name = "reviews"
reviews/Task.template = "{TEMPLATE}"
reviews/Task.choices = ["bad", "good"]
annotated/Task.name = "annotated"
annotated/Task.annotation = {{"type": "Classification", "sentence1": "Text", "labels": "Label"}}
Protocol.tasks = ["reviews", "annotated"]
Protocol.seeds = [5]
"""


def test_from_gin_to_results_and_on_a_machine_without_seqio(tiny_folder, monkeypatch, capsys):
    Path("mine.gin").write_text(GIN)
    flags = f"evaluate --model {tiny_folder} --fusion fid --gin.Protocol.shots=[2] --seeds 0,1"
    assert main(f"{flags} --gin_file mine.gin --store store --output first".split()) == 0
    with Path("first/results.csv").open() as file:
        cells = [
            (row["task"], row["shots"], row["seed"], row["scored"]) for row in csv.DictReader(file)
        ]
    assert cells == [(task, "2", seed, "6") for task in ("annotated", "reviews") for seed in "01"]

    monkeypatch.setattr("fidicl_jax.config.data.has_extra", lambda: False)
    shutil.move("store", "bucket")
    flags += " --tasks reviews,annotated --output second"
    assert main(flags.split()) == 1
    assert "pip install '.[tasks]'" in capsys.readouterr().err
    assert main(f"{flags} --store {Path('bucket').absolute().as_uri()}".split()) == 0
    assert Path("second/results.csv").read_text() == Path("first/results.csv").read_text()


def test_list_show_and_build_with_a_users_module(tiny_folder, capsys):
    Path("my_tasks.py").write_text(
        "from fidicl_jax.tasks import add_task\n"
        f"add_task('mine', template={TEMPLATE!r}, train='train.csv')"
    )
    assert main(["tasks", "list", "--mixture", "p3_train"]) == 0
    assert len(capsys.readouterr().out.split()) == 290
    common = f"--module my_tasks.py --model {tiny_folder}"
    assert main(f"tasks show mine --rows 1 --layout paper {common}".split()) == 0
    out = capsys.readouterr().out
    assert "# Input # Review: meal 0 # Output # Bad </s>" in out and " 32000 " in out
    assert main(f"tasks build --tasks mine --store store --publish copy {common}".split()) == 0
    assert "30 rows" in capsys.readouterr().out and list(Path("copy").rglob("*.arrow"))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--tasks coppa", "did you mean copa"),
        ("--gin.Protocol.sedes=[0]", "did you mean Protocol.seeds"),
        ("--gin.Protcol.seeds=[0]", "did you mean Protocol"),
        ("--gin.Data.own_tasks=[@Task]", "must be an instance of Task"),
        ("--module absent/random.py", "no such file"),
        ("--gin.Protocol.seeds=0", "must be a list"),
        ("--gin_file runs/evalute.gin", "did you mean runs/evaluate.gin"),
        ("--gin_file runs/evaluate_shots.gin --perturbations wrong", "unknown perturbation"),
        ("--gin_file runs/evaluate_perturbations.gin --shots 0", "shots must be greater than"),
    ],
)
def test_mistakes_get_the_nearest_name(tiny_folder, capsys, flags, cause):
    assert main(f"evaluate --model {tiny_folder} --output out {flags}".split()) == 1
    assert cause in capsys.readouterr().err
