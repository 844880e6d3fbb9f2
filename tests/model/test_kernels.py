"""The fused kernels, as far as they can be checked with no accelerator."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.experimental.pallas import tpu

from fidicl_jax import FidiclWarning, InputError, load_config
from fidicl_jax.bench.agreement import kernel_errors
from fidicl_jax.data import p3_lengths
from fidicl_jax.fusion import core
from fidicl_jax.model import kernels, sharding
from fidicl_jax.model.config import T5Config
from fidicl_jax.model.t5 import Remat
from fidicl_jax.training.config import Episodes, RunConfig
from fidicl_jax.training.params import Skeleton
from fidicl_jax.training.plan import LAYOUT
from fidicl_jax.training.trainer import Trainer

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


@pytest.fixture
def cudnn_calls(monkeypatch):
    """cuDNN has no interpreter, so JAX's plain version takes the arguments that pass its checks."""
    attend, calls = jax.nn.dot_product_attention, []

    def stand_in(q, k, v, bias, mask, *, implementation, **options):
        cudnn.check_is_flash_attention(q, k, v, cudnn.AttentionLayout.BTNH.value, 91300, True, True)
        calls.append(implementation)
        return attend(q, k, v, bias, mask, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    return calls


@pytest.mark.parametrize(("name", "head_size"), [("cudnn", 64), ("cudnn", 128), ("pallas", 64)])
def test_no_token_sees_another_segment(cudnn_calls, name, head_size):
    # The longest row is two of Pallas's blocks. One row has a segment for every token.
    rng, length = np.random.default_rng(0), kernels.LONGEST_ROW
    segment = np.stack([rng.permutation(length) * 1024, np.sort(rng.integers(9, size=length))])
    q, k, v = rng.standard_normal((3, 2, length, 1, head_size), np.float32)
    position = rng.standard_normal((1, length, length), np.float32)
    with tpu.force_tpu_interpret_mode():
        found = jax.jit(kernels.KERNELS[name].attend)(q, k, v, position, segment)
    logits = np.einsum("rnd,rkd->rnk", q[:, :, 0], k[:, :, 0], optimize=True) + position
    weights = jax.nn.softmax(logits, where=segment[:, :, None] == segment[:, None])
    np.testing.assert_allclose(found[:, :, 0], weights @ v[:, :, 0], atol=1e-4)


def test_with_fused_gin_a_run_with_dropout_trains_through_a_kernel(cudnn_calls, monkeypatch):
    monkeypatch.setattr(kernels, "available", lambda *_: ["plain", "cudnn"])
    episodes = Episodes(count=1, shots=2, queries=2, max_input=20, max_target=4)
    mesh = sharding.make_mesh(jax.devices()[:1])

    def trainer(attention, *files):
        run = RunConfig(load_config(files, {"Model.shape": CONFIG}).model, episodes)
        return Trainer(run, CONFIG, LAYOUT, mesh, jnp.dtype("float32"), 2**33, attention=attention)

    with pytest.warns(FidiclWarning, match="hardware/fused.gin"):
        assert trainer("cudnn").kernel is None
    plain, fused = (trainer(name, "hardware/fused.gin") for name in ("plain", "cudnn"))
    (batch,) = plain.pack(p3_lengths.draw(0, count=1, shots=2, queries=2)).batches
    params, keys = plain.random_params(), jax.random.split(jax.random.key(0))

    def losses(trainer):
        loss = jax.jit(trainer.cross_entropy())
        return [float(loss(params, batch, key, 0)) for key in keys]

    expected = losses(plain)
    assert not cudnn_calls
    assert losses(fused) == pytest.approx(expected, rel=1e-5)
    assert cudnn_calls == ["cudnn"]
    assert expected[0] != pytest.approx(expected[1], rel=1e-3)  # the other dropout is on


def test_cudnns_call_matches_plain_attention_on_a_mesh(cudnn_calls):
    mesh = sharding.make_mesh(fsdp=2, tensor=2)
    errors = kernel_errors(kernels.KERNELS["cudnn"], CONFIG, jnp.float32, mesh)
    assert 0 < max(errors.values()) < 1e-4


def lowered_gradient(platform, kernel, remat=Remat.ATTENTION):
    skeleton, mesh = Skeleton(CONFIG), sharding.make_mesh(fsdp=2)
    params = {
        name: jax.ShapeDtypeStruct(
            x.shape, x.dtype, sharding=sharding.along(mesh, *skeleton.axes[name])
        )
        for name, x in skeleton.shapes.items()
    }
    ids = jax.ShapeDtypeStruct((20, 256), jnp.int32, sharding=sharding.along(mesh, "batch"))

    def loss(params, rows):
        model = skeleton.model(skeleton.cast(params, jnp.bfloat16))
        return core.encode(model, rows, kernel=kernel, remat=remat).sum()

    traced = jax.jit(jax.grad(loss)).trace(params, core.Rows(ids, ids))
    return traced.lower(lowering_platforms=(platform,)).as_text()


ONE_BIAS_A_DEVICE = 4 * CONFIG.num_heads  # less than one device's five rows would have


def most_squares(text):
    """Of 256 x 256, in one array. The position bias is built from the masks of 32 buckets."""
    shapes = set(re.findall(r"tensor<((?:\d+x)*)256x256x", text)) - {"32x"}
    return max(math.prod(map(int, shape.split("x")[:-1])) for shape in shapes)


@pytest.mark.parametrize("remat", [Remat.NOTHING, Remat.ATTENTION])
def test_pallas_lowers_for_a_tpu_with_one_bias(remat):
    text = lowered_gradient("tpu", kernels.KERNELS["pallas"], remat)
    assert text.count("tpu_custom_call") >= 3  # forward, and the gradients of queries and of keys
    assert most_squares(text) <= ONE_BIAS_A_DEVICE


def test_cudnn_lowers_for_cuda_with_one_bias(monkeypatch):
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91300)
    text = lowered_gradient("cuda", kernels.KERNELS["cudnn"], Remat.NOTHING)
    assert "__cudnn$fmhaScaleBiasSoftmax" in text
    assert "__cudnn$fmhaScaleBiasSoftmaxBackward" in text
    assert most_squares(text) <= ONE_BIAS_A_DEVICE
    assert most_squares(lowered_gradient("cuda", None)) >= 20 * CONFIG.num_heads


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
