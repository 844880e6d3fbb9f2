"""Users' one-line annotations of their own files."""

import json

import cloudpickle
import datasets
import pytest
import tasksource

from fidicl_jax.errors import InputError
from fidicl_jax.tasks import annotated
from fidicl_jax.tasks.annotated import own_source

LINE = {"type": "Classification", "sentence1": "text", "labels": "label"}
PICK = {"type": "MultipleChoice", "inputs": "q", "choices": ["a", "b", "c"], "labels": "key"}


@pytest.fixture
def make(tmp_path):
    def make(annotation, content, split="train", **options):
        path = tmp_path / ("rows.csv" if isinstance(content, str) else "rows.jsonl")
        path.write_text(
            content if isinstance(content, str) else "\n".join(map(json.dumps, content))
        )
        return own_source("mine", annotation, files={split: path}, **options)

    return make


def rendered(source):
    return [texts[0] if texts else None for _, texts in source.texts(*source.splits)]


def targets(source):
    return [text and text.target for text in rendered(source)]


@pytest.mark.parametrize("split", ["train", "validation"])
def test_a_lone_file_stays_whole_and_every_label_is_offered(make, split):
    names = [f"kind {i:02}" for i in range(12)]
    source = make(LINE, "text,label\nunsure,\n" + "".join(f"x,{name}\n" for name in names), split)
    assert targets(source) == [None, *names]
    assert sorted(rendered(source)[1].choices) == names


@pytest.mark.parametrize(
    ("content", "values"),
    [
        ([{"text": "x", "label": label} for label in (1, -1, 0)], {0: "no", 1: "yes"}),
        ("text,label\nx,1\nx,\nx,0\n", {"0": "no", "1": "yes"}),
    ],
)
def test_label_values_name_the_labels_and_hidden_ones_are_skipped(make, content, values):
    source = make(LINE | {"label_values": values}, content)
    assert targets(source) == ["yes", None, "no"]
    assert sorted(rendered(source)[0].choices) == ["no", "yes"]


@pytest.mark.parametrize("keys", [("2", "-1", "0", "1"), ("C", "", "A", "B")])
def test_a_hidden_answer_does_not_shift_the_others(make, keys):
    texts = rendered(make(PICK, "q,a,b,c,key\n" + "".join(f"Q,x,y,z,{key}\n" for key in keys)))
    assert texts.pop(1) is None
    assert all(f"{t.target}: {gold}" in t.input for t, gold in zip(texts, "zxy", strict=True))


def test_tags_may_be_text(make):
    line = {"type": "TokenClassification", "tokens": "words", "labels": "tags"}
    assert targets(make(line, [{"words": ["Ann", "ran"], "tags": ["N", "V"]}])) == ["Ann:N\nran:V"]


def test_a_source_with_extractors_reaches_a_worker(make):
    line = tasksource.Classification(
        tasksource.get.post.text, tasksource.constant("Why?"), tasksource.name("y", ["no", "yes"])
    )
    source = make(line, [{"post": {"text": "x"}, "y": y} for y in (1, 0)], recast="symbols")
    before = cloudpickle.dumps(source)
    version = source.version("train")
    for sent in map(cloudpickle.loads, (before, cloudpickle.dumps(source))):
        assert rendered(sent)[0] == ("text_A: x\ntext_B: Why?", "yes", ["no", "yes"])
        assert sent.version("train") == version


def test_the_version_follows_the_file_the_annotation_and_the_recast(make):
    content = "text,other,label\nx,y,no\nz,w,yes\n"
    changes = [{}, {"sentence1": "other"}, {"question": "Well?"}]
    changes += [{"sentence1": lambda row: row["text"].upper()}]
    versions = [make(LINE | change, content).version("train") for change in changes]
    versions += [make(LINE, content, recast="nli").version("train")]
    source = make(LINE, content)
    assert source.version("train") == versions[0]
    make(LINE, content.replace("z", "v"))
    assert len({*versions, source.version("train")}) == 6


@pytest.mark.parametrize(
    ("annotation", "content", "message"),
    [
        (LINE | {"type": "Clasification"}, "", "did you mean Classification"),
        (LINE | {"label": "y"}, "", "did you mean labels"),
        ("Classification", "", "an annotation is"),
        (LINE, "text,label\n", r"mine cannot be annotated: .*rows\.csv: no rows"),
        (LINE, "body,label\nx,y\n", "mine cannot be annotated: .*text"),
        ({"type": "Classification", "labels": "label"}, "text,label\nx,y\n", "named sentence1"),
        ({"type": "Classification", "sentence1": "text"}, "text,label\nx,y\n", "named labels"),
        (LINE, [{"text": "x", "label": 0.5}], "labels are numbers"),
        (LINE | {"labels": lambda row: row["nope"]}, "text,label\nx,y\n", "KeyError: 'nope'"),
        (PICK, "q,a,b,c,key\nQ,x,y,z,A\nQ,x,y,z,C\n", "without a gap"),
        (PICK, [{"q": "Q", "a": "x", "b": "y", "c": "z", "key": 3}], "row 1: the label 3"),
    ],
)
def test_bad_input_is_named(make, annotation, content, message):
    with pytest.raises(InputError, match=message):
        rendered(make(annotation, content))


def test_a_recast_must_suit_the_type(make):
    with pytest.raises(InputError, match="unknown MultipleChoice recast 'nli'"):
        make(PICK, "", recast="nli")


def labelled(path, *labels):
    path.write_text("text,label\n" + "".join(f"row {i},{x}\n" for i, x in enumerate(labels)))
    return path


def texts_of(source, split):
    return [text for _, texts in source.texts(split) for text in texts]


@pytest.mark.parametrize("others", [[], ["train"], ["validation"], ["train", "validation"]])
def test_a_test_file_stays_whole_and_in_order(tmp_path, monkeypatch, others):
    monkeypatch.setattr(annotated, "MAX_ROWS", 4)
    files = {split: labelled(tmp_path / f"{split}.csv", *"abcabc") for split in others}
    files["test"] = labelled(tmp_path / "test.csv", *"cbbcbcb")
    source = own_source("mine", LINE, files=files, recast="classes")
    assert list(source.splits) == [*others, "test"]
    expected = [(f"row {i}", label) for i, label in enumerate("cbbcbcb")]
    assert [text[:2] for text in texts_of(source, "test")] == expected
    assert len({tuple(text.choices) for s in source.splits for text in texts_of(source, s)}) == 1
    assert [len(source.rows(split)) for split in others] == [4] * len(others)


def test_a_split_must_be_known_and_a_test_file_must_have_labels(tmp_path):
    with pytest.raises(InputError, match="unknown split 'tests'"):
        own_source("mine", LINE, files={"tests": tmp_path})
    files = {"train": labelled(tmp_path / "train.csv", "a", "b"), "test": tmp_path / "test.jsonl"}
    files["test"].write_text('{"text": "x", "label": null}\n')
    with pytest.raises(InputError, match="every label of the test split is hidden"):
        own_source("mine", LINE, files=files).rows("test")


def saved(path, feature, labels):
    rows = datasets.Dataset.from_dict({"text": [["x"]] * len(labels), "label": labels})
    rows.cast_column("label", feature).to_parquet(path)
    return path


def test_parquet_files_keep_their_class_names_though_they_number_them_apart(tmp_path):
    files = {
        split: saved(tmp_path / f"{split}.parquet", datasets.ClassLabel(names=names), [0, -1, 1])
        for split, names in {"train": ["yes", "no"], "test": ["no", "maybe"]}.items()
    }
    source = own_source("mine", LINE, files=files, recast="classes")
    assert [text.target for text in texts_of(source, "train")] == ["yes", "no"]
    assert [text[1:] for text in texts_of(source, "test")] == [
        (target, ["yes", "no", "maybe"]) for target in ("no", "maybe")
    ]
    renamed = LINE | {"label_values": {0: "off", 1: "on"}}
    source = own_source("mine", renamed, files={"train": files["train"]})
    assert targets(source) == ["off", None, "on"]


def test_a_parquet_file_keeps_its_tags_names(tmp_path):
    tags = datasets.List(datasets.ClassLabel(names=["N", "V"]))
    line = {"type": "TokenClassification", "tokens": "text", "labels": "label"}
    files = {"train": saved(tmp_path / "rows.parquet", tags, [[1]])}
    assert targets(own_source("mine", line, files=files)) == ["x:V"]
