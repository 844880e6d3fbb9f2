"""Trains a method that has a memory module or an auxiliary loss.

Such hooks need a whole episode at once. So a micro-batch gives each device one episode, padded
and not packed.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from fidicl_jax.data.examples import Episode
from fidicl_jax.fusion import core, hooks
from fidicl_jax.fusion.batch import LaidOut, lay_out
from fidicl_jax.fusion.core import NONE, AnyArray, Rows
from fidicl_jax.fusion.matched import Shots
from fidicl_jax.fusion.methods import Method
from fidicl_jax.fusion.packing import padded
from fidicl_jax.model.dropout import Dropout
from fidicl_jax.model.t5 import T5
from fidicl_jax.model.tokenizer import PAD
from fidicl_jax.training.batching import Update
from fidicl_jax.training.config import RunConfig
from fidicl_jax.training.cost import Work
from fidicl_jax.training.objectives import Metrics, Objective
from fidicl_jax.training.params import Params, method_params_of
from fidicl_jax.training.recipe import Recipe
from fidicl_jax.training.setup import StepSetup
from fidicl_jax.training.task_losses import SLOT_TOTALS, slot_totals

_LENGTHS, _TARGET_LENGTHS = (64, 128, 192), (8,)  # besides the longest that there can be


class Episodes(NamedTuple):
    """An episode's rows are its shots, and then its queries."""

    rows: Rows
    spans: Int[AnyArray, "episodes rows 2"]
    target_starts: Int[AnyArray, "episodes shots"]
    classes: Int[AnyArray, "episodes shots"]
    targets: Int[AnyArray, "episodes queries target_length"]  # padded with NONE
    first_number: Int[AnyArray, " episodes"]  # seeds the dropout masks
    slot: Int[AnyArray, " episodes"]  # its place in the update
    weight: Float[AnyArray, " episodes"]  # of each target token
    share: Float[AnyArray, " episodes"]  # of the mean auxiliary loss
    divisor: Float[AnyArray, " episodes"]  # the number of means that the main loss sums


class HookedRecipe(Recipe):
    name = "a method's hooks"

    def objective(self, setup: StepSetup) -> Objective:
        skeleton = setup.skeleton

        def objective(
            trainable: Params, frozen: Params, batch: Episodes, key: Array, _: Array
        ) -> tuple[Params, Metrics]:
            def total(trained: Params) -> tuple[Array, Metrics]:
                params = frozen | trained
                model = skeleton.model(skeleton.cast(params, setup.dtype))
                options = setup.encoder_options | {"remat": setup.remat_for(batch.rows.ids.size)}
                each, aux = losses(
                    model, skeleton.method, method_params_of(params), batch, key, **options
                )
                loss, weights = each.sum(), batch.weight * (batch.targets != NONE).sum((1, 2))
                totals = slot_totals(each, weights, batch.slot, setup.run.episodes.count)
                metrics = {"loss": loss, SLOT_TOTALS: totals}
                metrics |= {"aux_loss": aux} if skeleton.method.aux_loss else {}
                return loss + aux * batch.divisor.max(), metrics

            return jax.grad(total, has_aux=True)(trainable)

        return objective

    def shapes(self, setup: StepSetup, sample: Iterable[Sequence[Episode]]) -> list[Any]:
        settings, (lengths, targets) = setup.run.episodes, _ladders(setup)
        size = setup.batcher.largest.shards, settings.shots, settings.queries
        return [_stacked([], *size, *shape, 0, 0) for shape in product(lengths, targets)]

    def pack(self, setup: StepSetup, episodes: Sequence[Episode]) -> Update:
        settings, shards = setup.run.episodes, setup.batcher.largest.shards
        laid = lay_out(episodes, settings.method, setup.batcher.layout, settings.loss_group)
        divisor = round(sum(one.weight * one.nodes for one in laid))
        ordered, batches = sorted(laid, key=lambda one: max(one.sizes)), []
        for part in (ordered[at : at + shards] for at in range(0, len(laid), shards)):
            needs = max(part[-1].sizes), max(len(answer) for one in part for answer in one.answers)
            length, target_length = (
                min(n for n in ladder if n >= need)
                for ladder, need in zip(_ladders(setup), needs, strict=True)
            )
            size = shards, settings.shots, settings.queries
            batches.append(_stacked(part, *size, length, target_length, 1 / len(laid), divisor))
        return Update(laid, batches, divisor, Work.of(laid))


def recipe_for(run: RunConfig) -> Recipe:
    """Returns the recipe of meta-training with the run's method."""
    return (
        HookedRecipe()
        if run.episodes.method.needs_whole_episodes and run.episodes.shots
        else Recipe()
    )


def _ladders(setup: StepSetup) -> list[list[int]]:
    largest = setup.batcher.largest
    pairs = (_LENGTHS, largest.length), (_TARGET_LENGTHS, largest.longest_target or 1)
    return [[*(size for size in sizes if size < most), most] for sizes, most in pairs]


def _stacked(
    laid: Sequence[LaidOut],
    count: int,
    shots: int,
    queries: int,
    length: int,
    target_length: int,
    share: float,
    divisor: int,
) -> Episodes:
    def of(one: LaidOut | None, is_real: bool) -> Episodes:
        ids = padded(one.segments if one else [], shots + queries, length)
        starts, classes = padded([one.target_starts, one.classes] if one else [], 2, shots)
        return Episodes(
            Rows(np.maximum(ids, PAD), np.where(ids == NONE, NONE, 0).astype(np.int32)),
            padded(one.spans if one else [], shots + queries, 2),
            starts,
            classes,
            padded(one.answers if one else [], queries, target_length),
            np.int32(one.first_number if one else 0),
            np.int32(one.slot if one else 0),
            *np.array([one.weight if one else 0, share, divisor], np.float32) * is_real,
        )

    # Spare places repeat an episode, since a hook need not give finite gradients on padding.
    each = [of(laid[n % len(laid)] if laid else None, n < len(laid)) for n in range(count)]
    return jax.tree.map(lambda *parts: np.stack(parts), *each)


def losses(
    model: T5,
    method: Method,
    params: Mapping[str, Array],
    batch: Episodes,
    key: Array,
    **options: Any,
) -> tuple[Float[Array, " episodes"], Float[Array, ""]]:
    """Returns each episode's weighted negative log-likelihood, and the weighted auxiliary loss."""
    shots, rate = batch.classes.shape[1], model.config.dropout_rate
    is_real = batch.rows.segment != NONE
    # Tokens are numbered as in a packed batch, so they get the same dropout masks.
    counted = jnp.cumsum(jax.lax.collapse(is_real, 1, 3), 1) + batch.first_number[:, None] - 1
    flat, numbers = jax.tree.map(
        lambda x: jax.lax.collapse(x, 0, 2), (batch.rows, counted.reshape(is_real.shape))
    )
    encoded = core.encode(model, flat, Dropout.of(rate, key, numbers), **options)

    def of_episode(one: Episodes, states: Array, last_number: Array) -> tuple[Array, Array]:
        real, column = one.rows.segment != NONE, jnp.arange(states.shape[1])
        means = core.span_means(states, one.spans)
        known = Shots(means[:shots], one.classes[:, None] == one.classes)
        tokens = hooks.Tokens(
            jnp.where(real[:shots], jnp.arange(shots)[:, None], NONE).ravel(),
            (real[:shots] & (column >= one.target_starts[:, None])).ravel(),
            shots,
        )
        of_shots = jax.lax.collapse(states[:shots], 0, 2)
        slots = method.memory_fn(params, of_shots, tokens)
        bias = None
        if method.weighs_shots:
            bias = core.shot_biases(partial(method.shot_bias_fn, params, known), means[shots:])
        # With teacher forcing, a target is a chain of nodes, and each predicts the next token.
        scored, targets = one.targets != NONE, jnp.maximum(one.targets, PAD)
        depth = jnp.broadcast_to(jnp.arange(targets.shape[1]), targets.shape)
        nodes = core.Nodes(jnp.where(depth == 0, PAD, jnp.roll(targets, 1, 1)), depth - 1, depth)
        dropout = Dropout.of(rate, key, last_number + jnp.cumsum(scored).reshape(scored.shape))
        memory = core.project(model, *slots)
        hidden = core.decode(model, memory, states[shots:], real[shots:], nodes, bias, dropout)
        log_probs = core.target_log_probs(model, hidden, core.Targets(depth, targets))
        aux = method.aux_loss_fn(params, hooks.Seen(known, means[shots:], of_shots, tokens, slots))
        return -(log_probs * scored).sum() * one.weight, aux * one.share

    loss, aux = jax.vmap(of_episode)(batch, encoded.reshape(*is_real.shape, -1), counted[:, -1])
    return loss, aux.sum()
