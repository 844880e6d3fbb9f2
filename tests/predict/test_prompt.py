import pytest
from hypothesis import given
from hypothesis import strategies as st

from fidicl_jax import InputError
from fidicl_jax.data.templates import Template
from fidicl_jax.fusion.layout import Layout
from fidicl_jax.fusion.methods import METHODS
from fidicl_jax.predict.prompt import Prompt, Prompter, Tally
from fidicl_jax.predict.task import FewShotTask, Item


@pytest.fixture(scope="module")
def build(checkpoint):
    tokenizer = checkpoint.tokenizer
    prompter = Prompter(Prompt(), tokenizer, Layout.named("t5", tokenizer), METHODS["fid"])

    def build(text, choices=("yes", "no")):
        tally = Tally()
        return prompter.example(Item("row 1", {"text": text}), choices, tally), tally

    return build


def test_truncation_cuts_the_text_and_keeps_the_instruction(build):
    (short, _), (long, tally) = build("word"), build("word " * 500)
    assert len(long.input) == 256
    assert tally["cut"] == 1
    assert long.input[long.span[1] :].tolist() == short.input[short.span[1] :].tolist()


def test_labels_are_listed_only_while_they_fit(build, checkpoint):
    few, many = (build("hi", tuple(f"kind {n}" for n in range(k)))[0] for k in (3, 60))
    assert "kind 2" in checkpoint.tokenizer.decode(few.input)
    assert "kind" not in checkpoint.tokenizer.decode(many.input)


@given(st.lists(st.text() | st.sampled_from(["</s>", "<pad>", "<extra_id_0>"])).map("".join))
def test_no_text_becomes_a_control_token(build, text):
    example, tally = build(text)
    assert tally["empty"] if example is None else all(2 <= i < 32000 for i in example.input)


def test_unknown_text_is_counted(build):
    assert build("这是一个例子")[1]["unknown"] == 1
    assert build("a fine day for a long walk 🙂")[1]["unknown"] == 0


@pytest.mark.parametrize(
    ("choices", "cause"),
    [
        (("好", "坏"), "tokenise alike"),
        (("a b", "a  b"), "tokenise alike"),
        (("word " * 300 + "a", "word " * 300 + "b"), "once truncated"),
        (("\u200b", "no"), "empty once tokenised"),
    ],
)
def test_choices_that_the_model_cannot_tell_apart(build, choices, cause):
    with pytest.raises(InputError, match=cause):
        build("hi", choices)


@pytest.mark.parametrize(
    "source",
    [
        "{{ text.__class__.__mro__ }}",
        "{{ text * 10**12 }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ text | no_such_filter }}",
        "{% include 'other' %}",
        "{{ text",
    ],
)
def test_templates_fail_with_a_message(source):
    with pytest.raises(InputError, match="template"):
        Template(source).render({"text": "hi"}, "row 1")


def test_a_column_may_be_named_like_a_jinja_function():
    template = Template("{{ namespace }}{% for n in range(2) %}{{ n }}{% endfor %}")
    assert template.variables == ["namespace"]
    assert template.render({"namespace": "a"}, "row 1") == "a01"


def test_labels_merge_by_case_and_spaces_only(caplog):
    labels = ["Good", " good ", "NA", "01", "1", "null", "GOOD"]
    with caplog.at_level("INFO", "fidicl_jax"):
        task = FewShotTask.build(
            [Item("row", {"text": "hi"}, label) for label in labels], source="shots"
        )
    assert task.classes == ("01", "1", "Good", "NA", "null")
    assert [shot.label for shot in task.shots].count("Good") == 3
    assert "one label" in caplog.text
