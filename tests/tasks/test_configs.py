"""Several configs in one process, and tasks and modules that are defined again."""

import json
import logging
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import seqio

from fidicl_jax import InputError, load_config
from fidicl_jax.api.tasks import build_tasks, list_mixtures, list_tasks, show_task
from fidicl_jax.config.data import Data, Task
from fidicl_jax.io import modules
from fidicl_jax.tasks import add_task, catalog

MODULE = """
import seqio
from fidicl_jax.tasks import add_task
from my_words import START
add_task("mine", template=START + " {{ text }} ||| {{ label }}", train="rows.csv")
seqio.MixtureRegistry.add("my_mixture", ["mine"], default_rate=1)
"""


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FIDICL_DATA_DIR", str(mirror_of("default")))
    Path("rows.csv").write_text("text,label\nsoup,good\n")
    before = catalog.names()
    yield
    modules.unload()
    for name in catalog.names() - before:
        seqio.TaskRegistry.remove(name)
        seqio.MixtureRegistry.remove(name)


def mirror_of(word):
    examples = [{"input": word, "target_scores": {"yes": 1, "no": 0}}] * 20
    for task in ("winowhy", "novel_concepts"):
        (folder := Path(word, "bigbench", task)).mkdir(parents=True)
        content = {"examples": examples, "append_choices_to_input": False}
        (folder / "task.json").write_text(json.dumps(content))
    return Path(word).absolute()


def task(start, name="own"):
    return Task(name=name, template=start + " {{ text }} ||| {{ label }}", train="rows.csv")


@pytest.fixture
def first_rows(checkpoint):
    def read(data, *names):
        store = data.open_store(checkpoint.tokenizer, names, build=True, skip_absent=False)
        tasks = [store.select(name).tasks[0] for name in names]
        files = [store.open(task, next(iter(task.splits))) for task in tasks]
        return [store.tokenizer.decode(file[0].input) for file in files]

    return read


def process_state():
    return dict(os.environ), list(sys.path), logging.getLogger("tensorflow").level


@pytest.mark.parametrize("workers", [1, 2])
def test_two_configs_in_threads_and_in_turn(first_rows, workers):
    configs = {}
    for word in ("red", "blue"):
        Path(f"{word}.py").write_text(
            MODULE.replace("from my_words import START", f"START={word!r}")
        )
        own = {"own_tasks": [task(word)], "modules": [f"{word}.py"]}
        configs[word] = Data(data_dir=str(mirror_of(word)), workers=workers, **own)
    before, words = process_state(), ["red", "blue", "red", "blue"]
    names = "winowhy", "novel_concepts", "own", "my_mixture"
    with ThreadPoolExecutor() as pool:
        found = list(pool.map(lambda word: first_rows(configs[word], *names), words))
    assert found == [[f"Q: {word} A:"] * 2 + [f"{word} soup"] * 2 for word in words]
    assert process_state() == before

    assert first_rows(Data(), "winowhy") == ["Q: default A:"]
    assert not {"own", "mine"} & list_tasks(load_config()).keys()


def test_a_seqio_pipeline_keeps_the_mirror_that_it_was_made_with():
    with Data(data_dir=str(mirror_of("red"))).registries():
        rows = catalog.find("winowhy").source.get_dataset("validation")
    assert {row["inputs"] for row in rows.as_numpy_iterator()} == {b"Q: red\nA:"}


def test_a_name_that_is_registered_again_is_replaced_and_rebuilt(first_rows):
    add_task(**vars(task("Before")))
    seqio.MixtureRegistry.add("my_mixture", ["own"], default_rate=1)
    assert first_rows(Data(), "my_mixture") == ["Before soup"]
    add_task(**vars(task("After")))
    assert first_rows(Data(own_tasks=[task("Gin")]), "my_mixture") == ["Gin soup"]
    assert first_rows(Data(), "my_mixture") == ["After soup"]

    for name in ("winowhy", "copa", "mirror_p3", "my_mixture"):
        with pytest.raises(InputError, match=f"already a task or a mixture named {name}"):
            add_task(**vars(task("Other", name)))
    with pytest.raises(InputError, match="already a task"):
        first_rows(Data(own_tasks=[task("Twice")] * 2), "own")
    assert first_rows(Data(), "own") == ["After soup"]


@pytest.mark.parametrize("name", ["my_tasks.py", "my_tasks"])
def test_an_edited_module_is_loaded_anew(first_rows, monkeypatch, name):
    if name.endswith(".py"):
        monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    Path("my_tasks.py").write_text(MODULE + "print('.', file=open('runs', 'a'), flush=True)")
    Path("my_words.py").write_text("START = 'Cold'")
    data, before = Data(modules=[name]), process_state()
    assert first_rows(data, "mine") == first_rows(data, "my_mixture") == ["Cold soup"]
    assert Path("runs").read_text() == ".\n"

    for file, old, new, expected in (
        (Path("my_words.py"), "Cold", "Warm", "Warm soup"),
        (Path("my_tasks.py"), "{{ text }}", "{{ label}}", "Warm good"),
    ):
        stat = file.stat()  # the same size and time, which Python's bytecode goes by
        file.write_text(file.read_text().replace(old, new))
        os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
        assert first_rows(data, "my_mixture") == [expected]
    assert process_state() == before


def test_a_module_that_failed_runs_again_once_mended(first_rows):
    Path("my_tasks.py").write_text(MODULE)
    with pytest.raises(InputError, match="cannot import my_tasks: No module named 'my_words'"):
        first_rows(data := Data(modules=["my_tasks"]), "mine")
    Path("my_words.py").write_text("START = 'Hot'")
    assert first_rows(data, "mine") == ["Hot soup"]


def test_list_show_and_build_from_python(tiny_folder, capsys):
    bindings = {"Evaluation.model": tiny_folder, "Data.store": "store"}
    config = load_config(bindings=bindings).override({"Data.own_tasks": [task("Hot")]})
    assert "p3_train" in list_mixtures(config) and list_tasks(config, "own") == {"own": "own"}
    ((title, lines),) = show_task(config, "own")
    assert title == "own, train, row 0" and ("as a query", "Hot soup </s>") in lines
    ((store, names),) = build_tasks(config, [(str(tiny_folder), ["own"], False, False)] * 2)
    assert names == ["own"] and store.select("own").summary() == "1 tasks, 1 rows, 0 skipped"
    assert capsys.readouterr() == ("", "")
