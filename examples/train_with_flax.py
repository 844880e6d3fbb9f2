"""Trains T5 for fusion in the decoder with a plain Flax loop: train_with_flax.py MODEL OUTPUT"""

import sys
from dataclasses import replace

import numpy as np
import optax
from flax import nnx
from jax import Array

import fidicl_jax as fi

TEXTS = ["I loved it", "A waste of time", "Great fun", "Dull and slow", "Superb", "Never again"]
LABELS = ["good", "bad"] * 3
checkpoint = fi.load_checkpoint(sys.argv[1])
model = checkpoint.model
optimizer = nnx.Optimizer(model, optax.adamw(1e-3), wrt=nnx.Param)


def tokenize(texts: list[str], length: int) -> np.ndarray:
    """Ends each text with the end token 1, and pads it with 0."""
    rows = [[*checkpoint.tokenizer.encode(text)[: length - 1], 1] for text in texts]
    return np.array([row + [0] * (length - len(row)) for row in rows])


@nnx.jit
def train_step(
    model: fi.T5, optimizer: nnx.Optimizer, shots: Array, queries: Array, targets: Array
) -> Array:
    loss, grads = nnx.value_and_grad(fi.fid_loss)(model, shots, queries, targets)
    optimizer.update(model, grads)
    return loss


shots = tokenize([f"# Input # {x} # Output # {y}" for x, y in zip(TEXTS, LABELS, strict=True)], 24)
queries, targets = tokenize(TEXTS, 8), tokenize(LABELS, 2)
rng = np.random.default_rng(0)
for step in range(30):
    # Two episodes, each with four of the examples as shots and the other two as queries.
    support, query = np.split(np.array([rng.permutation(6) for _ in range(2)]), [4], axis=1)
    loss = train_step(model, optimizer, shots[support], queries[query], targets[query])
    print(f"step {step}: loss {loss:.4f}")

# The record tells `fidicl predict` and `evaluate` how the shots and queries were laid out.
record = replace(checkpoint.record, fusion="fid", layout="t5")
fi.export_checkpoint(replace(checkpoint, record=record), sys.argv[2])
