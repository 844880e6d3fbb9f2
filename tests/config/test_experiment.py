"""`load_config`: one frozen value, which leaves gin's own state alone."""

import pickle
from dataclasses import FrozenInstanceError

import gin
import numpy as np
import pytest

import fidicl_jax as fi
from fidicl_jax.config.experiment import load_for
from fidicl_jax.config.gin_files import PACKAGED
from fidicl_jax.config.sections import Study
from fidicl_jax.fusion.methods import METHODS
from fidicl_jax.io import modules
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


def test_a_bad_value_beside_a_study_is_refused_and_resets_nothing():
    with pytest.raises(fi.InputError, match=r"Training\.keep"):
        fi.load_config(["runs/smoke.gin", "studies/smoke.gin"], {"Training.keep": 0})
    with pytest.raises(fi.InputError, match=r"Data\.max_rows"):
        load_for("tasks", ["studies/smoke.gin"], ["Data.store='mine'", "Data.max_rows=0"])
    assert load_for("tasks", [], ["Evaluation.model=%MODEL", "Data.max_rows=3"]).data.max_rows == 3


def test_every_packaged_study_loads_in_python():
    studies = sorted(PACKAGED.glob("studies/*.gin"))
    assert studies and all(fi.load_config(path).binds(Study) for path in studies)


def test_a_config_does_not_follow_the_callers_dict():
    mixtures = {"p3_train": np.float32(1)}
    config = fi.load_config().override({"Episodes.mixtures": mixtures})
    mixtures["other"] = 1
    assert config.episodes.mixtures == {"p3_train": 1}


def test_a_run_keeps_its_method_when_another_configs_module_takes_the_name(tmp_path):
    def run_config(name, shots):
        module = tmp_path / f"{name}_{shots}.py"
        module.write_text(f"import fidicl_jax; fidicl_jax.add_method({name!r}, shots={shots!r})")
        bindings = {"Data.modules": [module], "Episodes.fusion": name}
        return fi.load_config("runs/smoke.gin", bindings).run_config()

    first, second = run_config("mine", "cached"), run_config("mine", "joined")
    assert (first.episodes.method.shots, second.episodes.method.shots) == ("cached", "joined")
    run_config("renamed", "cached")
    assert "mine" not in METHODS
    modules.unload()
    assert "renamed" not in METHODS


@pytest.mark.parametrize("name", ["fid", "fid-matched"])
def test_episodes_with_a_built_in_method_can_go_to_another_process(name):
    episodes = fi.load_config("runs/smoke.gin", {"Episodes.fusion": name}).run_config().episodes
    assert pickle.loads(pickle.dumps(episodes)).method == METHODS[name]
