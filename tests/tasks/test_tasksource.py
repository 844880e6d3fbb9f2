"""tasksource's catalogs: what is registered, and its rows from a mirror and from a mock Hub."""

import json
from collections import Counter
from functools import partial
from itertools import product

import cloudpickle
import datasets
import pytest
import seqio
import tasksource
from tasksource import eval_only, parked

from fidicl_jax.cli.main import main
from fidicl_jax.errors import InputError
from fidicl_jax.tasks import annotated, catalog, tasksource_tasks
from fidicl_jax.tasks.held_out import held_out_reason
from fidicl_jax.tasks.hub import Pins
from fidicl_jax.tasks.rows import Absent

MIXTURES = ["tasksource_train", "tasksource_nli", "tasksource_symbols", "tasksource_multilingual"]
# The library's ids, or their first parts. Written apart from the guard's own list.
CONTAMINATED = """
    anli hellaswag super_glue/cb super_glue/copa super_glue/wic glue/rte glue/wnli winogrande
    balanced-copa xcopa xstory_cloze xlwic winodict winowhy definite_pronoun_resolution
    recast_white/dpr art tracie joci swag equate doc-nli multilingual-NLI-26lang-2mil7
    dataset_train_nli zero-shot-label-nli multilingual-zero-shot-label-nli tasksource_dpo_pairs
    icl-symbol-tuning-instruct UltraFeedback-paired strategy-qa vitaminc language-identification
""".split()  # noqa: SIM905


def source(name):
    return seqio.TaskRegistry.get(name).source


def sources(mixture):
    return [task.source for task in seqio.MixtureRegistry.get(mixture).tasks]


def registered():
    """The catalog and id of each annotation that has a task."""
    found = (task.source for task in catalog.all_tasks())
    entries = [one.entry for one in found if isinstance(one, tasksource_tasks.LibrarySource)]
    return {("multilingual" if entry.multilingual else "english", entry.id) for entry in entries}


def rendered(one, split="train", cap=None):
    return [text for _, texts in one.texts(split, cap) for text in texts]


@pytest.fixture
def publish(hub):
    """Uploads a commit, and forgets the last one, as a new process would."""

    def upload(repo, config="default", classes=None, **splits):
        tables = {split: datasets.Dataset.from_list(rows) for split, rows in splits.items()}
        if classes:
            label = datasets.ClassLabel(names=classes)
            tables = {split: rows.cast_column("label", label) for split, rows in tables.items()}
        hub.upload(repo, config, **{split: rows.data.table for split, rows in tables.items()})
        pins.known.clear()

    with (pins := Pins()).in_use():
        yield upload


def sentences(count, label=None):
    return [{"sentence": f"line {i}", "label": label or i % 2} for i in range(count)]


def test_the_mixtures_are_large_and_hold_their_recast():
    recasts = ["instruction", "nli", "symbols", "instruction"]
    for mixture, recast in zip(MIXTURES, recasts, strict=True):
        found = sources(mixture)
        assert len(found) >= 400
        assert {(one.template, one.symbols) for one in found} == {(recast, recast == "symbols")}
    assert source("tasksource_glue_sst2_nli").dataset == "tasksource_glue_sst2"
    for mixture in ("tasksource_train", "tasksource_multilingual"):
        kinds = {one.entry.kind for one in sources(mixture)}
        assert kinds == {"Classification", "MultipleChoice", "TokenClassification"}


def test_no_mixture_touches_a_held_out_source():
    listed = [*tasksource.list_tasks().id, *tasksource.list_tasks(multilingual=True).id]
    used = {name for _, name in registered()}
    for name in CONTAMINATED:
        matches = {task for task in listed if f"{task}/".startswith(f"{name}/")}
        assert matches, f"{name} is no longer in the library"
        assert not matches & used
    repos = {repo.split("/")[-1].lower() for repo in tasksource.hub_datasets(used)}
    assert not repos & {"anli", "hellaswag", "winogrande", "xlwic", "bigbench", "story_cloze"}


def test_the_guard_matches_whole_words_of_any_name():
    assert held_out_reason(["new-task", "someone/ANLI-French"]) == "is held out"
    assert held_out_reason(["WANLI", "quartz", "wice", "cbt/ne"]) is None


def test_numeric_and_multi_label_tasks_have_mixtures_of_their_own():
    def ids(*mixtures):
        return {one.entry.id for mixture in mixtures for one in sources(mixture)}

    numbers, lists = ids("tasksource_numbers"), ids("tasksource_lists")
    assert numbers >= {"glue/stsb", "clear/readability", "oasst2_dense_flat/quality"}
    assert lists == {"lex_glue/eurlex"}
    assert "stsb_multi_mt/de" in ids("tasksource_multilingual_numbers") - ids(*MIXTURES)
    assert not (numbers | lists) & ids(*MIXTURES, "tasksource_heads")
    assert ids("tasksource_all_heads") == ids("tasksource_heads") | numbers | lists


def test_each_annotation_is_registered_or_listed_with_a_reason(capsys):
    assert main(["tasks", "list", "--left-out"]) == 0
    lines = [line.split("\t") for line in capsys.readouterr().out.splitlines()]
    reasons = {(where, name): reason for where, name, reason in lines}
    whole = {("vision", name) for name in tasksource.list_tasks(vision=True).id}
    for where, soft in product(["english", "multilingual"], [False, True]):
        listed = tasksource.list_tasks(multilingual=where != "english", soft=soft)
        whole |= {(where, name) for name in listed.id}
    whole |= {("eval_only", name) for name in eval_only.REASONS}
    whole |= {("parked", name) for name in parked.PARKED}
    assert sorted([*registered(), *reasons]) == sorted(whole)
    assert reasons["english", "hellaswag"] == "is held out"
    assert "soft labels" in reasons["english", "UNLI"]

    assert main(["tasks", "list"]) == 0
    out, err = capsys.readouterr()
    assert out.splitlines() == [task.name for task in catalog.all_tasks()]
    assert f"{len(lines)} of tasksource's annotations are left out; --left-out" in err
    assert main(["tasks", "list", "--left-out", "--mixtures"]) == 1


def test_every_mirrored_task_renders(data_dir, monkeypatch):
    monkeypatch.setenv("FIDICL_DATA_DIR", str(data_dir))
    monkeypatch.setattr(annotated, "MAX_ROWS", 60)
    tasksource_tasks._load.cache_clear()
    present = [one for mixture in MIXTURES for one in sources(mixture) if one.is_mirrored()]
    assert len({one.dataset for one in present}) >= 40
    for one in sorted(present, key=lambda one: one.dataset):
        for split in one.splits:
            texts = rendered(one, split)
            assert len(texts) >= 0.9 * len(one.rows(split)) > 0, one.dataset
            if one.entry.kind != "TokenClassification":
                assert all(text.target in text.choices for text in texts), one.dataset
    tasksource_tasks._load.cache_clear()


def test_a_mirror_is_versioned_by_its_files_and_says_what_it_lacks(tmp_path, monkeypatch):
    monkeypatch.setenv("FIDICL_DATA_DIR", str(tmp_path))
    one = cloudpickle.loads(cloudpickle.dumps(source("tasksource_glue_sst2")))
    assert not one.is_mirrored()
    with pytest.raises(Absent, match="tasksource_glue_sst2 is absent"):
        one.version("train")
    folder = tmp_path / "raw/glue/sst2"
    folder.mkdir(parents=True)
    (folder / "train.jsonl").write_text("\n".join(map(json.dumps, sentences(20))))
    with pytest.raises(InputError, match=r"tasksource_glue_sst2 .* labels are numbers"):
        one.rows("train")
    seen = set()
    for names in (["bad", "good"], ["sour", "sweet"]):
        (folder / "labels.json").write_text(json.dumps({"label": names}))
        seen.add(one.version("train"))
        assert {text.target for text in rendered(one)} == set(names)
    assert len(seen) == 2
    assert one.is_mirrored()


def test_hub_validation_stays_whole_and_hidden_labels_are_skipped(publish):
    splits = {"train": sentences(30), "validation": sentences(10) + sentences(2, -1)}
    publish("nyu-mll/glue", "sst2", ["negative", "positive"], **splits)
    one = source("tasksource_glue_sst2")
    assert [len(texts) for _, texts in one.texts("validation")] == [1] * 10 + [0] * 2
    assert [text.target for text in rendered(one)] == ["negative", "positive"] * 15
    before = one.version("train")
    publish("nyu-mll/glue", "sst2", ["negative", "positive"], **splits | {"train": sentences(31)})
    assert one.version("train") != before


def test_hub_rows_are_capped_and_validation_is_cut_from_train(publish, monkeypatch):
    monkeypatch.setattr(annotated, "MAX_ROWS", 50)
    publish("nyu-mll/glue", "sst2", ["negative", "positive"], train=sentences(200))
    one = source("tasksource_glue_sst2_symbols")
    train, validation = ({text.input for text in rendered(one, split)} for split in one.splits)
    assert (len(train), len(validation), len(train & validation)) == (50, 20, 0)


def test_a_source_that_puts_the_gold_choice_first_gives_nothing_away(publish):
    wrong = {f"distractor{i}": f"wrong {i}" for i in (1, 2, 3)}
    rows = [{"question": f"Why {i}?", "correct_answer": "right", **wrong} for i in range(400)]
    publish("allenai/sciq", train=rows, validation=rows[:4])
    texts = rendered(source("tasksource_sciq"))
    assert all(f"{text.target}: right" in text.input for text in texts)
    places = Counter(text.target for text in texts)
    assert all(70 < places[letter] < 130 for letter in "ABCD")


def test_a_hub_set_that_is_missing_or_has_changed_is_absent(publish):
    with pytest.raises(Absent, match="nyu-mll/glue is absent: the Hub has no such data set"):
        source("tasksource_glue_cola").version("train")
    publish("nyu-mll/glue", "cola", train=[{"other": "x", "label": 0}] * 20)
    with pytest.raises(Absent, match=r"tasksource_glue_cola cannot be annotated: .*sentence"):
        source("tasksource_glue_cola").rows("train")


def test_a_users_annotation_reads_a_hub_set(publish):
    publish("me/notes", "en", ["no", "yes"], train=sentences(6), validation=sentences(4))
    line = {"type": "Classification", "sentence1": "sentence", "labels": "label"}
    one = annotated.own_source("notes", line, dataset="me/notes", config="en")
    assert [text.target for text in rendered(one, "validation")] == ["no", "yes"] * 2


def test_a_hub_split_that_is_named_for_testing_serves_nothing_else(publish):
    publish("me/notes", "en", ["no", "yes"], train=sentences(20), validation=sentences(5, 1))
    line = {"type": "Classification", "sentence1": "sentence", "labels": "label"}
    make = partial(annotated.own_source, "notes", line, dataset="me/notes", config="en")
    one = make(test="validation")
    assert {split: len(one.rows(split)) for split in one.splits} == {
        "train": 18,
        "validation": 2,
        "test": 5,
    }
    assert [text.target for text in rendered(one, "test")] == ["yes"] * 5
    for name, message in (("final", "unknown test split 'final'"), ("train", "is for training")):
        with pytest.raises(InputError, match=message):
            make(test=name).rows("test")
