import pytest

from fidicl_jax.data.paper import SUITES
from fidicl_jax.errors import InputError
from fidicl_jax.results.folder import Cell, Result
from fidicl_jax.results.summary import mean_name, task_means

ELEVEN = SUITES["meta_test_11"]


def result(task, template, seed, right, total, shots=16):
    scores = [[1.0, 0.0]] * right + [[0.0, 1.0]] * (total - right)
    cell = Cell(task, template, "fid", shots, seed, "none")
    return Result(cell, 0, list(range(total)), [0] * total, scores)


def means(results):
    return task_means((result.cell, result.accuracy) for result in results)


def test_no_level_is_weighted_by_its_size():
    results = [
        result("a", "x", 0, 10, 10),
        result("a", "x", 1, 1, 2),
        result("a", "y", 0, 1, 4),
        result("b", "x", 0, 10, 100),
    ]
    assert means(results) == pytest.approx({"a": (0.75 + 0.25) / 2, "b": 0.1})


def test_a_mean_refuses_mixed_settings():
    with pytest.raises(InputError, match="fid, 1 shot with fid, 16 shots"):
        means([result("a", "x", 0, 1, 2), result("a", "x", 0, 1, 2, shots=1)])


@pytest.mark.parametrize(
    ("tasks", "partial", "name"),
    [
        *[(tasks, [], suite) for suite, tasks in SUITES.items()],
        (ELEVEN[:-1], [], "mean of 10 tasks (meta_test_11 lacks story_cloze)"),
        (ELEVEN[4:-1], [], "mean of 6 tasks (meta_test_7 lacks story_cloze)"),
        (ELEVEN, ["cb"], "mean of 11 tasks (meta_test_11 lacks some templates of cb)"),
        ([*ELEVEN, "mine"], [], "mean of 12 tasks"),
        (["cb", "copa"], [], "mean of 2 tasks"),
        (["cb"], ["cb"], "mean of 1 task (without some templates of cb)"),
    ],
)
def test_only_a_whole_suite_gives_its_name_to_a_mean(tasks, partial, name):
    assert mean_name(tasks, partial) == name
