from collections import Counter
from random import Random

import pytest

from fidicl_jax.tasks.recasts import Schema, bare, choose, classify, entail, tag

COLOURS = Schema(["red", "green", "blue", "grey", "pink", "teal"], offered=4)
SKY = {"sentence1": "The sky.", "labels": 2}


def draws(recast, row, schema, count=400):
    return [text for seed in range(count) for text in recast(row, schema, Random(seed))]


def question(label, *choices, prompt="Which?"):
    return {"inputs": prompt, "labels": label} | {f"choice{i}": c for i, c in enumerate(choices)}


def test_an_instruction_offers_the_gold_and_three_others_in_any_order():
    texts = draws(classify, SKY, COLOURS)
    places = Counter(text.choices.index("blue") for text in texts)
    assert sorted(places) == [0, 1, 2, 3]
    assert min(places.values()) > 70
    a, b, c, d = texts[0].choices
    ask = f'Answer with "{a}", "{b}", "{c}" or "{d}", and nothing else.'
    assert texts[0][:2] == (f"{ask}\nThe sky.", "blue")


@pytest.mark.parametrize(
    ("asked", "ending"),
    [
        ("Alike?", "\nAlike?\ntext_A: The sky.\ntext_B: The sea."),
        ("Like {sentence2}", "\nThe sky.\nLike The sea."),
    ],
)
def test_a_pair_is_shown_with_its_question(asked, ending):
    schema = COLOURS._replace(question=asked)
    assert draws(classify, SKY | {"sentence2": "The sea."}, schema, 1)[0].input.endswith(ending)


def test_a_hypothesis_is_entailed_just_when_it_names_the_gold():
    texts = draws(entail, SKY, COLOURS)
    assert all(("is blue." in text.input) == (text.target == "entailment") for text in texts)
    assert 160 < sum(text.target == "entailment" for text in texts) < 240


def test_symbol_tuning_gets_bare_text_and_every_label():
    schema = COLOURS._replace(question="Which colour?")
    assert draws(bare, SKY, schema, 1) == [("The sky.", "blue", COLOURS.labels)]


@pytest.mark.parametrize("label", [-1, None])
def test_hidden_labels_give_nothing(label):
    row = SKY | question(label, "x", "y")
    assert not [t for one in (classify, entail, bare, choose) for t in draws(one, row, COLOURS, 1)]
    assert not draws(choose, row, Schema(), 1)
    assert not draws(tag, {"tokens": ["a", "b"], "labels": [0, label]}, COLOURS, 1)


def test_choices_lose_padding_and_repeats_and_keep_the_gold():
    assert {len(t.choices) for t in draws(choose, question(2, "x", "y", "x", None), Schema())} == {
        2
    }
    for text in draws(choose, question(39, *(f"no. {i}" for i in range(40))), Schema(), 20):
        assert len(text.choices) == 26
        assert f"{text.target}: no. 39" in text.input


def test_a_prompt_that_holds_its_choices_stands_alone():
    (text,) = draws(choose, question(1, "tea", "milk", prompt="tea or milk?"), Schema(), 1)
    assert (*text[:2], sorted(text.choices)) == ("tea or milk?", "milk", ["milk", "tea"])


def test_choices_that_point_at_others_are_reworded_or_skipped():
    (text,) = draws(choose, question(0, "None of the above", "x", "y"), Schema(), 1)
    assert f"{text.target}: None of the other options" in text.input
    assert not draws(choose, question(2, "x", "y", "Both A and B"), Schema(), 1)


def test_tagging_lists_the_rows_tags_among_ten():
    schema = Schema([f"T{i}" for i in range(30)])
    (text,) = draws(tag, {"tokens": ["Ann", "ran"], "labels": [29, 0]}, schema, 1)
    assert text.target == "Ann:T29\nran:T0"
    assert text.input.endswith("\nAnn\nran")
    assert (text.input.count('"T'), '"T29"' in text.input, text.choices) == (10, True, ())
