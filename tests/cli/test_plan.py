import json
import os

import jax
import jax.numpy as jnp
import pytest

from fidicl_jax import InputError
from fidicl_jax.api.plan import plan_run
from fidicl_jax.cli.main import main
from fidicl_jax.config.experiment import load_config
from fidicl_jax.fusion.batch import Shape
from fidicl_jax.model import sharding
from fidicl_jax.model.config import T5Config
from fidicl_jax.model.t5 import Remat
from fidicl_jax.training import accelerators, plan, roofline
from fidicl_jax.training.config import Batching, Model, RunConfig
from fidicl_jax.training.cost import Work
from fidicl_jax.training.trainer import Trainer

BASE = T5Config(
    vocab_size=32128, d_model=768, d_ff=2048, num_heads=12, head_size=64,
    encoder_layers=12, decoder_layers=12,
)  # fmt: skip
V4 = accelerators.find("v4-8").chip


def base_on(devices, memory=V4.memory, **batching):
    run = RunConfig(Model(shape=BASE), batching=Batching(**batching))
    mesh = sharding.make_mesh(jax.devices()[:devices], fsdp=devices)
    return Trainer(run, BASE, plan.LAYOUT, mesh, jnp.dtype("bfloat16"), int(memory))


def test_a_plan_reports_what_the_compiler_found(capsys):
    flags = "--gin_file runs/smoke.gin --accelerator h100-4 --tensor 2 --json"
    assert main(["plan", *flags.split()]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["mesh"] == {"data": 1, "fsdp": 2, "tensor": 2}
    assert (found["fits"], found["compiler_is_native"]) == (True, False)
    # Weights and two moments, in float32, over four devices.
    assert found["state_bytes"] == pytest.approx(3 * found["parameters"], rel=0.01)
    assert found["peak_bytes"] > found["state_bytes"] * 4 / 3
    assert {"all-gather", "all-reduce"} <= found["collectives"].keys()
    assert found["tokens_per_device"] == 32 * 128 / 2
    assert found["programs"] == 2  # the run file allows one shape
    assert found["executed_over_needed_flops"] > 1
    bounds = found["step_seconds_by"]
    assert found["least_step_seconds"] == bounds[found["bound_by"]] == max(bounds.values())
    assert found["chip_hours"] == pytest.approx(found["least_step_seconds"] * 40 * 4 / 3600)


def test_made_up_lengths_cost_what_p3s_do():
    # `benchmarks.step_counts` measures these on the real tasks.
    typical = plan.typical_run(base_on(4))
    assert typical.programs <= 8
    assert typical.needed_flops == pytest.approx(21.5e12, rel=0.05)
    assert typical.executed_flops / typical.needed_flops == pytest.approx(1.27, abs=0.05)


def test_a_small_shape_that_recomputes_less_is_compiled_too():
    trainer = base_on(1, 16 << 30, tokens_per_device=12288)
    small, smaller = Shape(4, 384, 64), Shape(2, 384, 64)
    trainer.batcher.shapes = [smaller, small]
    assert trainer.remat > trainer.remat_for(small.places) == Remat.NOTHING
    assert plan.fullest_shapes(trainer) == [trainer.batcher.largest, small]


def test_each_bound_follows_its_own_cost():
    shape, trainer = Shape(32, 384, 256, longest_target=8), base_on(1)

    def seconds(trainer, chip=V4, **options):
        return roofline.update_seconds(trainer, chip, [[shape]], **options)

    alone, recomputing = seconds(base_on(1, remat=False)), seconds(base_on(1, remat=True))
    executed = trainer.flops(Work.executed(shape)) / V4.flops
    assert executed < alone.arithmetic < recomputing.arithmetic < executed * 4 / 3
    assert alone.collectives == 0
    assert seconds(trainer, fused=True).memory < alone.memory
    assert seconds(trainer, V4._replace(memory_rate=1e9)).binding == "memory"

    shared = seconds(base_on(4), V4._replace(link_rate=1e9))
    assert shared.binding == "collectives"
    # Three quarters of the weights come in, and of their gradients go out, at two bytes each.
    assert shared.collectives == pytest.approx(3 * trainer.skeleton.size / 1e9, rel=0.03)


def test_xxl_does_not_fit_one_gpu(capsys):
    flags = "--gin_file runs/paper/fid_xl.gin --gin_file models/xxl.gin --accelerator h100-1"
    flags += " --gin.Batching.shapes=1"
    assert main(["plan", *flags.split()]) == 1
    out = capsys.readouterr().out
    assert out.startswith("h100-1: DOES NOT FIT")
    assert "no hardware has confirmed" in out
    assert "bound by arithmetic" in out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--accelerator v5e-33", "did you mean v5litepod-32"),
        ("--accelerator v4-8 --gin_file hardware/gpu_8.gin", "v4-8 has 4"),
    ],
)
def test_a_wrong_accelerator_is_named(capsys, flags, message):
    assert main(["plan", "--gin_file", "runs/smoke.gin", *flags.split()]) == 1
    assert message in capsys.readouterr().err


def test_the_library_call_leaves_the_process_alone():
    environment, settings = dict(os.environ), dict(jax.config.values)
    with pytest.raises(InputError, match="a process of its own"):
        plan_run(load_config("runs/paper/fid_xl.gin"), accelerators.find("h100-64"))
    assert (dict(os.environ), dict(jax.config.values)) == (environment, settings)


def test_slices_have_their_published_shapes():
    shapes = {
        "v4-8": "v4:2x2x1",
        "v4-32": "v4:2x2x4",
        "v5p-128": "v5p:4x4x4",
        "v5litepod-32": "v5e:4x8",
    }
    assert {name: accelerators.find(name).topology for name in shapes} == shapes
