"""Users' one-line annotations of their own files."""

import json

import cloudpickle
import pytest
import tasksource

from fidicl_jax.errors import InputError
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
