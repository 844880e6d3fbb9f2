"""The fused kernels, as far as they can be checked with no accelerator."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.experimental.pallas import tpu

from fidicl_jax import InputError
from fidicl_jax.bench.agreement import kernel_errors
from fidicl_jax.fusion import core
from fidicl_jax.model import kernels, sharding
from fidicl_jax.model.config import T5Config
from fidicl_jax.model.t5 import Remat
from fidicl_jax.training.params import Skeleton

CONFIG = T5Config(
    vocab_size=128,
    d_model=32,
    d_ff=32,
    num_heads=2,
    head_size=64,
    encoder_layers=1,
    decoder_layers=1,
)


def test_pallas_matches_plain_attention_when_interpreted():
    mesh = sharding.make_mesh(jax.devices()[:1])
    with tpu.force_tpu_interpret_mode():
        errors = kernel_errors(kernels.KERNELS["pallas"], CONFIG, jnp.float32, mesh)
    assert max(errors.values()) < 1e-4


def test_cudnns_call_matches_plain_attention_on_a_mesh(monkeypatch):
    # cuDNN has no interpreter, so JAX's own version of the same function takes its arguments.
    attend = jax.nn.dot_product_attention
    monkeypatch.setattr(
        jax.nn, "dot_product_attention", lambda *a, implementation, **k: attend(*a, **k)
    )
    mesh = sharding.make_mesh(fsdp=2, tensor=2)
    errors = kernel_errors(kernels.KERNELS["cudnn"], CONFIG, jnp.float32, mesh)
    assert 0 < max(errors.values()) < 1e-4


def lowered_gradient(platform, kernel):
    skeleton, mesh = Skeleton(CONFIG), sharding.make_mesh(fsdp=2)
    params = {
        name: jax.ShapeDtypeStruct(
            x.shape, x.dtype, sharding=sharding.along(mesh, *skeleton.axes[name])
        )
        for name, x in skeleton.shapes.items()
    }
    ids = jax.ShapeDtypeStruct((4, 256), jnp.int32, sharding=sharding.along(mesh, "batch"))

    def loss(params, rows):
        model = skeleton.model(skeleton.cast(params, jnp.bfloat16))
        return core.encode(model, rows, kernel=kernel, remat=Remat.ATTENTION).sum()

    traced = jax.jit(jax.grad(loss)).trace(params, core.Rows(ids, ids))
    return traced.lower(lowering_platforms=(platform,)).as_text()


def test_pallas_lowers_for_a_tpu():
    text = lowered_gradient("tpu", kernels.KERNELS["pallas"])
    assert text.count("tpu_custom_call") >= 3  # forward, and the gradients of queries and of keys


def test_cudnn_lowers_for_cuda(monkeypatch):
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91300)
    text = lowered_gradient("cuda", kernels.KERNELS["cudnn"])
    assert "__cudnn$fmhaScaleBiasSoftmax" in text
    assert "__cudnn$fmhaScaleBiasSoftmaxBackward" in text


def test_bfloat16_gradients_are_multiplied_in_bfloat16():
    operands = re.findall(r"dot_general.*: \((.*)\) ->", lowered_gradient("cuda", None))
    exact = [pair for pair in operands if "f32" in pair]
    # Those are the position table's, which has 32 buckets.
    assert len(operands) > 20
    assert len(exact) == 2


@pytest.mark.parametrize(
    ("name", "platform", "dtype", "cause"),
    [
        ("cudnn", "cpu", jnp.bfloat16, "needs bfloat16 on a GPU"),
        ("pallas", "tpu", jnp.float32, "this is float32"),
        ("palas", "tpu", jnp.bfloat16, "did you mean pallas"),
    ],
)
def test_a_kernel_that_cannot_run_is_refused(monkeypatch, name, platform, dtype, cause):
    assert kernels.chosen(platform, dtype) is None
    monkeypatch.setenv(kernels.VARIABLE, name)
    with pytest.raises(InputError, match=cause):
        kernels.chosen(platform, dtype)
