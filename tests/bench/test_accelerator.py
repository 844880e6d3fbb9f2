"""`python -m benchmarks.accelerator`, tiny, on the CPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from benchmarks.accelerator import bare, check, parts
from fidicl_jax.bench.workload import Workload
from fidicl_jax.fusion.engine import Engine
from fidicl_jax.model import kernels, sharding
from fidicl_jax.training.params import Skeleton

ROOT = Path(__file__).parents[2]
# What JAX, Flax, Optax, Orbax, PyTorch and gin do not bring.
ABSENT = [
    *bare.UNUSED,
    *("datasets", "pandas", "rouge_score", "seqio", "sklearn", "tensorboardX", "tensorflow"),
    *("transformers", "upath"),
]


def run(output, *flags, absent=()):
    hook = output.parent / "sitecustomize.py"
    hook.write_text(f"import sys; sys.modules.update(dict.fromkeys({list(absent)}))")
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.accelerator", "--output", output, *flags],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(hook.parent), "JAX_NUM_CPU_DEVICES": "2"},
        capture_output=True,
        text=True,
    )
    return done, list(map(json.loads, (output / "results.jsonl").read_text().splitlines()))


@pytest.mark.slow
def test_it_checks_and_measures_on_a_bare_machine(tmp_path):
    flags = "--tiny --seconds 3600 --parts check queries xl xl-fused"
    done, rows = run(tmp_path / "out", *flags.split(), absent=ABSENT)
    assert done.returncode == 0, done.stdout + done.stderr
    errors = {row["dtype"]: row["scores_error"] for row in rows if "scores_error" in row}
    assert errors["float32"] < min(errors["bfloat16"], errors["int8"])
    shares = {row["part"]: row for row in rows if "share_of_ceiling" in row}
    assert shares["queries"]["queries_per_second"] > 0
    assert shares["xl"]["programs"] == 2
    assert all(row["compile_seconds"] > 0 for row in shares.values())
    assert "SKIPPED queries: the paper's recipe needs transformers" in done.stdout
    assert "SKIPPED xl-fused" in done.stdout


def test_the_papers_recipe_scores_as_we_do():
    mesh, skeleton = sharding.make_mesh(jax.devices()[:1]), Skeleton(check.SHAPE)
    engine = Engine(skeleton.model(skeleton.random(0, mesh)), mesh)
    row = parts.recipe_row(engine, Workload.random(), ours=1.0, count=2)
    assert row["greatest_score_difference"] < 1e-4


def test_a_kernel_that_mixes_segments_fails_the_check(monkeypatch):
    def leaky(q, k, v, position, _):
        return jax.nn.dot_product_attention(q, k, v, position[None].astype(q.dtype), scale=1.0)

    checked = check.Check()
    monkeypatch.setattr(kernels, "chosen", lambda *_: kernels.Kernel(leaky, "cpu"))
    row = checked.row(sharding.make_mesh(jax.devices()[:1]), "bfloat16", "leaky")
    assert "scores" in row["failed"]
    assert "gradients" in row["failed"]


def test_what_the_time_does_not_allow_is_named(tmp_path):
    done, first = run(tmp_path / "out", "--tiny", "--seconds", "0.001", "--parts", "base", "xl")
    assert done.returncode == 0
    assert "SKIPPED base: out of time\nSKIPPED xl: out of time" in done.stdout
    done, both = run(tmp_path / "out", "--tiny", "--seconds", "0.001", "--parts", "check")
    assert done.returncode == 1
    assert done.stdout.endswith(".jsonl.\nFAILED check: out of time\n")
    assert both[: len(first)] == first


def test_full_sizes_are_refused_without_an_accelerator(tmp_path):
    done, rows = run(tmp_path / "out")
    assert done.returncode == 1
    assert "--tiny" in done.stderr
    assert [row.get("failed") for row in rows] == [None, "no GPU or TPU"]
