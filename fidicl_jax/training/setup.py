"""What a run's settings come to on a mesh: attention kernel, micro-batches and recomputation."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from fidicl_jax.errors import warn
from fidicl_jax.fusion.layout import Layout
from fidicl_jax.model import kernels, sharding
from fidicl_jax.model.t5 import Remat
from fidicl_jax.training import objectives
from fidicl_jax.training.batching import Batcher
from fidicl_jax.training.config import RunConfig
from fidicl_jax.training.cost import Room
from fidicl_jax.training.params import Params, Skeleton, with_method_prefix

# A micro-batch of this many tokens a device keeps it busy, so more is not worth recomputing for.
_AMPLE_TOKENS = 4096
_SHAPES_AHEAD, _SHAPES_ON_A_CPU = 7, 16


class StepSetup:
    """All that a `Recipe` builds its objective and its batches from. It holds no weights."""

    def __init__(
        self,
        run: RunConfig,
        skeleton: Skeleton,
        layout: Layout,
        mesh: Mesh,
        dtype: jnp.dtype,
        *,
        device_bytes: int,
        state_bytes: int,
        activation_copies: int,
        cpu: bool,
        attention: str | None,
    ) -> None:
        """Micro-batches fill what the state leaves of a device, with that many activations each."""
        self.run, self.skeleton, self.mesh, self.dtype = run, skeleton, mesh, dtype
        self.kernel = kernels.chosen(sharding.platform(mesh), dtype, attention)
        if self.kernel and run.model.dropout_rate and run.model.encoder_attention_dropout:
            self.kernel = None
            warn(
                "fused attention has no dropout, so training keeps to plain attention; to give up "
                "the encoder's attention dropout for it, add --gin_file hardware/fused.gin"
            )
        self.encoder_options: dict[str, Any] = {
            "kernel": self.kernel,
            "attention_dropout": run.model.encoder_attention_dropout,
        }

        def batcher(tokens: int) -> Batcher:
            limited = run.episodes.limited(layout)
            shards, tile = sharding.batch_shards(mesh), 32 if cpu else kernels.TILE
            return Batcher(skeleton.config, run.episodes, limited, shards, tokens, tile)

        least = batcher(_AMPLE_TOKENS).largest
        self._room = Room(
            skeleton.config, mesh, device_bytes, state_bytes, activation_copies, least.length
        )
        if (tokens := run.batching.tokens_per_device) is None:
            tokens = self._room.tokens(self.remat_for(least.places))
            if cpu:  # where more only falls out of the caches
                tokens = min(tokens, _AMPLE_TOKENS)
        self.batcher = batcher(tokens)
        self.remat = self.remat_for(self.batcher.largest.places)
        # Idle chips cost money, and a mesh compiles slowly. One CPU can compile as it goes.
        self.compiles_ahead = mesh.size > 1 or not cpu
        batching, usual = run.batching, _SHAPES_AHEAD if self.compiles_ahead else _SHAPES_ON_A_CPU
        self.max_shapes = batching.shapes or min(usual, batching.row_sizes * batching.node_sizes)

    def remat_for(self, tokens: int) -> Remat:
        """Returns what the backward pass recomputes in a micro-batch of so many tokens."""
        forced = self.run.batching.remat
        if forced is None:
            return self._room.remat(tokens)
        return Remat.LAYERS if forced else Remat.NOTHING

    def cross_entropy(self, smoothing: float = 0.0, *, by_node: bool = False) -> objectives.Loss:
        """Returns the loss of meta-training, as a function of the parameters and a micro-batch."""
        return objectives.cross_entropy(
            self.skeleton,
            self.dtype,
            remat=self.remat_for,
            smoothing=smoothing,
            by_node=by_node,
            **self.encoder_options,
        )

    def replicated(self, params: Mapping[str, np.ndarray]) -> Params:
        """Puts a method's or a system's parameters on every device, under their training names."""
        everywhere = sharding.along(self.mesh)
        return with_method_prefix(
            {name: sharding.upload(value, everywhere) for name, value in params.items()}
        )
