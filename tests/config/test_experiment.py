"""`load_config`: one frozen value, which leaves gin's own state alone."""

from dataclasses import FrozenInstanceError

import gin
import numpy as np
import pytest

import fidicl_jax as fi
from fidicl_jax.config.experiment import load_for
from fidicl_jax.studies.expansion import expand


def test_two_configs_are_alive_at_once_beside_the_callers_own_gin():
    @gin.configurable(module="a_caller")
    def own(value=0):
        return value

    gin.parse_config("a_caller.own.value = 7")
    try:
        first = fi.load_config("runs/smoke.gin", {"Training.steps": np.int64(100)})
        second = fi.load_config(["runs/smoke.gin"], ["Training.steps = %N", ("N", 5)])
        assert (first.training.steps, second.training.steps, own()) == (100, 5, 7)
        assert "Training" not in gin.config_str()
    finally:
        gin.clear_config()
    assert first == second.override({"Training.steps": 100}) and second.training.steps == 5
    assert first.optimizer.name == "adamw"  # which no file names
    with pytest.raises(FrozenInstanceError):
        first.training.steps = 1


@pytest.mark.parametrize(
    ("binding", "message"),
    [
        ({"Training.stepz": 1}, "did you mean Training.steps"),
        ({"Training.steps": True}, "Training.steps must be a whole number"),
        ({"Optimizer.warmup": float("nan")}, "Optimizer.warmup must be"),
        ({"Protocol.tasks": "copa"}, "Protocol.tasks must be a list"),
        ({"T5Config.d_model": "wide"}, "Model.shape must be a whole number"),
        ("Training.seed = %SEED", "macro %SEED has no value"),
    ],
)
def test_a_bad_binding_is_named(binding, message):
    with pytest.raises(fi.InputError, match=message):
        fi.load_config("runs/smoke.gin", binding)


def test_a_command_does_not_need_the_sections_of_another():
    bindings = ["Training.steps = %STEPS", "Optimizer.warmup = 9", "Protocol.limit = 3"]
    assert load_for("evaluate", (), bindings).protocol.limit == 3
    with pytest.raises(fi.InputError, match="%STEPS"):
        load_for("train", (), bindings)


def test_a_studys_runs_may_define_its_macros():
    bindings = ["Training.steps = %STEPS", "rate/Run.bindings = {'STEPS': 7}"]
    runs = expand(fi.load_config("studies/smoke.gin", bindings))
    assert runs["rate-0.01"].configs["train"].training.steps == 7
