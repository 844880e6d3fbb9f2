import json

import pytest

from fidicl_jax import accelerators
from fidicl_jax.cli.main import main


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


def test_xxl_does_not_fit_one_gpu(capsys):
    flags = "--gin_file runs/paper/fid_xl.gin --gin_file models/xxl.gin --accelerator h100-1"
    assert main(["plan", *flags.split()]) == 1
    assert capsys.readouterr().out.startswith("h100-1: DOES NOT FIT")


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


def test_slices_have_their_published_shapes():
    shapes = {
        "v4-8": "v4:2x2x1",
        "v4-32": "v4:2x2x4",
        "v5p-128": "v5p:4x4x4",
        "v5litepod-32": "v5e:4x8",
    }
    assert {name: accelerators.find(name).topology for name in shapes} == shapes
