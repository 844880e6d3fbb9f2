import json
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fidicl_jax import FidiclWarning, InputError
from fidicl_jax.data.labels import flag_classes, flagged, one_label, split_labels
from fidicl_jax.predict.task import FewShotTask, Item

pytestmark = pytest.mark.filterwarnings("ignore::fidicl_jax.FidiclWarning")


def shots_of(*labels):
    return [Item(f"row {n}", {"text": f"text {n}"}, label) for n, label in enumerate(labels, 1)]


def test_a_query_is_a_shot_if_it_asks_the_same():
    task = FewShotTask.build(shots_of("a", "b"), source="")
    assert task.has_shot(Item("", {"text": " TEXT\r\n1"}, "b"))
    assert task.has_shot(Item("", {"text": "text 1"}, choices=["B", "a"]))
    assert not task.has_shot(Item("", {"text": "text 1"}, choices=["a", "c"]))
    assert not task.has_shot(Item("", {"text": "text 3"}))


def test_a_whole_number_is_one_label_however_it_was_saved():
    task = FewShotTask.build(shots_of("1", "1.0", "-2.00", "-2", "01", "1.10", "1.1"), source="")
    assert task.classes == ("-2.00", "01", "1", "1.1", "1.10")


def test_classes_that_were_saved_apart_stay_apart():
    task = FewShotTask(shots_of("1", "1.0", "2"), ("1", "1.0", "2"))
    assert [task.find(label) for label in ("1", "1.0", "2.0", "3")] == [0, 1, 2, None]
    assert task.by_class({"1": 3, "1.0": 4}, "priors") == {"1": 3, "1.0": 4}


@pytest.mark.parametrize(
    "labels",
    [
        ("tech support", "tech-support", "Tech_Support"),
        ("tech support", "techsupport", "tech  support"),
        ("billing", "billing."),
        ("cafe", "caf\u00e9"),
        ("0.5", "0.50"),
        ("1", "01", "+1"),
    ],
)
def test_labels_that_look_alike_are_named(labels):
    with pytest.warns(FidiclWarning, match="look alike") as caught:
        task = FewShotTask.build(shots_of(*labels * 2), source="")
    assert set(task.classes) == set(labels)
    assert all(repr(label) in str(caught[-1].message) for label in labels)


@pytest.mark.parametrize("labels", [("1", "-1"), ("C", "C++", "C#"), ("A", "A-"), ("1.5", "15")])
def test_signs_tell_labels_apart(labels):
    with warnings.catch_warnings(action="error"):
        assert set(FewShotTask.build(shots_of(*labels * 2), source="").classes) == set(labels)


@pytest.mark.parametrize(
    ("cell", "label"),
    [
        (["a"], "a"),
        ('["a"]', "a"),
        ("['a']", "a"),
        ([2.0], "2"),
        ([], ""),
        ("[spam]", "[spam]"),
        ("[0, 10]", "[0, 10]"),
    ],
)
def test_a_list_of_one_label_is_that_label(cell, label):
    assert one_label(cell, "") == label


@pytest.mark.parametrize("cell", [["a", "b"], "['a', 'b']", "['a' 'b']", [1, 0]])
def test_two_labels_need_the_flag(cell):
    with pytest.raises(InputError, match="--multi-label"):
        one_label(cell, "")


@given(
    st.lists(st.lists(st.booleans(), min_size=4, max_size=4), min_size=1, max_size=5),
    st.sampled_from([int, float, bool]),
    st.sampled_from([list, str, json.dumps, lambda row: str(np.array(row))]),
)
def test_zeros_and_ones_name_positions_however_they_were_saved(table, kind, write):
    rows = [split_labels(write([kind(flag) for flag in row]), "") for row in table]
    classes = flag_classes((("", row) for row in rows), ())
    assert [flagged(row, classes) for row in rows] == [np.flatnonzero(r).tolist() for r in table]


@given(
    st.lists(st.from_regex(r"""[a-c][a-c ,'"\\]{0,30}[a-c]""", fullmatch=True), unique=True),
    st.sampled_from([list, tuple, set, np.array]),
)
def test_names_come_back_from_any_container_that_pandas_wrote(names, kind):
    assert sorted(split_labels(str(kind(names)), "")) == sorted(names)


def test_brackets_may_be_part_of_a_name():
    assert split_labels("(a) first, (b) second", "") == ("(a) first", "(b) second")


def test_minus_one_among_the_shots_is_pointed_out():
    shots = shots_of(*["0", "1", "-1"] * 2)
    with pytest.warns(FidiclWarning, match="label -1 in s.csv is taken as a class"):
        FewShotTask.build(shots, source="s.csv")
    with warnings.catch_warnings(action="error"):
        FewShotTask.build(shots, ["-1", "0", "1"], source="s.csv")


def test_lists_of_class_numbers_are_no_flags_and_ragged_flags_are_refused():
    assert flag_classes([("", [0, 1]), ("", [1]), ("", [0, 2])], ()) == []
    assert flag_classes([("", [0, 1])], "012") == []
    with pytest.raises(InputError, match=r"line 2 has \[0, 1\].*each of 3 classes"):
        flag_classes([("line 1", [1, 0, 0]), ("line 2", [0, 1])], ())
