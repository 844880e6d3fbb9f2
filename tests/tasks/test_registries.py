import json
import re
import shutil

import pytest
import seqio

from fidicl_jax import InputError
from fidicl_jax.crosstask.crossfit.partition import TASKS
from fidicl_jax.data import paper
from fidicl_jax.data.store import Store
from fidicl_jax.evaluation.task_data import TaskData
from fidicl_jax.io.paths import cache_dir
from fidicl_jax.tasks import catalog, meta_test, promptsource
from fidicl_jax.tasks.build import build
from tests.tasks.mock_hub import p3_row


@pytest.fixture
def store(tmp_path, checkpoint):
    return Store(tmp_path / "store", checkpoint.tokenizer)


@pytest.fixture
def mirror(data_dir, monkeypatch):
    monkeypatch.setenv("FIDICL_DATA_DIR", str(data_dir))
    return data_dir


def built(store, name, **options):
    build(store, [name], **options)
    return TaskData(store, store.select(name).tasks[0])


def test_the_papers_counts():
    sizes = {"p3_train": 290, "meta_test_11": 116, "bigbench_valid": 14, "copa": 12}
    assert {name: len(catalog.tasks_of(name)) for name in sizes} == sizes
    assert sum(task.source.has_supports for task in catalog.tasks_of("meta_test_11")) == 112
    assert len({task.source.dataset for task in catalog.tasks_of("meta_test_7")}) == 7


def test_p3_train_touches_no_held_out_source():
    held_out = "anli|hellaswag|super_glue|winogrande|story_cloze|bigbench|score_eval|_rte|wnli"
    assert not [t.name for t in catalog.tasks_of("p3_train") if re.search(held_out, t.name)]


def test_seqio_shards_cover_what_the_store_holds(mirror, store):
    name = "super_glue_cb_GPT_3_style"
    stored = {(*one.input.tolist(), *one.target, 1) for one in built(store, name).queries(None)[0]}
    lengths, found = {"inputs": 1024, "targets": 16}, []
    for index in range(3):
        shard = seqio.get_dataset(
            name,
            lengths,
            seqio.EncDecFeatureConverter(pack=False),
            "validation",
            shard_info=seqio.ShardInfo(index, 3),
        )
        for row in shard.as_numpy_iterator():
            found.append(
                tuple(i for i in [*row["encoder_input_tokens"], *row["decoder_target_tokens"]] if i)
            )
    assert len(found) == 56 and set(found) == stored


def test_a_seqio_mixture_samples_its_tasks(mirror):
    rows = catalog.find("copa").get_dataset({"inputs": 128, "targets": 32}, "validation", seed=0)
    assert len({row["inputs"].tobytes() for row in rows.take(20).as_numpy_iterator()}) > 10


def test_published_rows_are_the_mirrors_few_shot_files(mirror, store):
    copa = built(store, "super_glue_copa_choose")
    lines = (mirror / "fewshot/super_glue_copa/42.jsonl").read_text().splitlines()
    for line, shot in zip(lines, copa.supports(16, 42), strict=True):
        assert json.loads(line)["premise"] in store.tokenizer.decode(shot.input)
        assert shot.gold == json.loads(line)["label"]
    assert copa.supports(4, 42) == copa.supports(16, 42)[:4]
    assert len(copa.supports(32, 42)) == 32
    with pytest.raises(InputError, match="has supports for seeds"):
        copa.supports(16, 7)

    rte = built(store, "super_glue_rte_GPT_3_style")
    assert len(rte.supports(16, 0)) == 16 and rte.supports(32, 0) is None


def test_rows_that_a_template_does_not_fit_are_counted(mirror, store):
    queries, skipped = built(store, "super_glue_copa__why_C1_or_C2").queries(None)
    assert (len(queries), skipped) == (52, 48)


def test_absent_sets_are_named_and_skipped_only_on_request(mirror, store):
    with pytest.raises(InputError, match=r"absent: .*hindu_knowledge.*--skip-absent"):
        build(store, ["bigbench_valid"])
    with pytest.raises(InputError, match=r"story_cloze.*cloze_test_ALL_val\.csv"):
        build(store, ["meta_test_7"])
    build(store, ["bigbench_valid"], skip_absent=True)
    selection = store.select("bigbench_valid")
    assert (len(selection.tasks), len(selection.absent)) == (9, 5)
    for task in selection.tasks:
        queries, skipped = TaskData(store, task).queries(None)
        assert skipped == 0 and len({query.gold for query in queries}) > 1
        assert len(TaskData(store, task).supports(16, 0)) == 16


def test_absence_does_not_hide_what_was_built(mirror, store, tmp_path, monkeypatch):
    names = ["winowhy", "novel_concepts"]
    build(store, names)
    shutil.copytree(mirror / "bigbench/novel_concepts", tmp_path / "less/bigbench/novel_concepts")
    monkeypatch.setenv("FIDICL_DATA_DIR", str(tmp_path / "less"))
    build(store, names, skip_absent=True)
    assert "winowhy" in store.select("winowhy").absent
    assert Store(store.root, store.tokenizer).select("winowhy").tasks


def test_the_mirror_mixture(mirror):
    names = {task.name for task in catalog.tasks_of("mirror_train")}
    assert {"glue_mrpc_equivalent", "tasksource_glue_sst2"} <= names
    assert not any(name.startswith("xsum") for name in names)


def test_held_out_supports_on_the_hub(hub, store, monkeypatch):
    name, facts = "super_glue_cb_GPT_3_style", paper.HELD_OUT["cb"]
    hub.upload("bigscience/P3", name, validation=[p3_row("query", "No")])
    rows = [{"premise": f"row {n}", "label": n % 2} for n in range(250)]
    hub.upload("aps/super_glue", "cb", train=rows)
    own = promptsource.PromptTemplate("{{ premise }} ||| {{ answer_choices[label] }}", "No ||| Yes")
    monkeypatch.setattr(promptsource, "template", lambda *_: own)
    shots = [store.tokenizer.decode(shot.input) for shot in built(store, name).supports(32, 1)]
    assert shots == [f"row {n}" for n in facts.support_rows["32"]["1"]]
    hub.requests.clear()
    assert built(Store(store.root, store.tokenizer), name).supports(16, 0)
    assert not hub.requests


def test_bigbench_on_the_hub(hub, store):
    row = {
        "inputs": "Q: Is it?\nA:",
        "targets": ["No. It is not."],
        "multiple_choice_targets": ["Yes", "No"],
    }
    hub.upload("tasksource/bigbench", "strategyqa", train=[row] * 40, validation=[row])
    assert [query.gold for query in built(store, "strategyqa").queries(None)[0]] == [1]
    with pytest.raises(InputError, match="absent: winowhy"):
        build(store, ["winowhy"])


def test_story_cloze_from_its_makers_file(hub, store, monkeypatch):
    path = cache_dir() / meta_test.STORY_CLOZE_FILE
    path.parent.mkdir(parents=True)
    header = [f"InputSentence{n}" for n in (1, 2, 3, 4)]
    header += ["RandomFifthSentenceQuiz1", "RandomFifthSentenceQuiz2", "AnswerRightEnding"]
    path.write_text("\n".join([",".join(header), *(f"{n},b,c,d,up,down,2" for n in range(1871))]))
    jinja = "{{ input_sentence_1 }} ||| {{ answer_choices[answer_right_ending - 1] }}"
    own = promptsource.PromptTemplate(jinja, "{{ sentence_quiz1 }} ||| {{ sentence_quiz2 }}")
    monkeypatch.setattr(promptsource, "template", lambda *_: own)
    data = built(store, "story_cloze_2016_Novel_Correct_Ending")
    assert store.tokenizer.decode(data.supports(16, 0)[0].input) == "1341"
    assert {query.gold for query in data.queries(None)[0]} == {1}


def test_crossfits_names_map_to_registered_tasks():
    mapped = {one.task for one in TASKS.values() if one.task}
    assert len(mapped) == 88
    assert mapped <= set(seqio.TaskRegistry.names())
