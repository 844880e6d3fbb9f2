"""A sample of unlabelled rows, from which the next ones to label are chosen."""

import hashlib
import logging
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fidicl_jax.errors import InputError, quote, warn
from fidicl_jax.fusion.methods import READOUT
from fidicl_jax.learners.readout.selection import choose_rows
from fidicl_jax.predict.models import Model, ModelLoader, Models
from fidicl_jax.predict.prompt import Prompt
from fidicl_jax.predict.task import FewShotTask, Item
from fidicl_jax.predict.text_vectors import TextVectors

log = logging.getLogger(__name__)

MAX_SUGGESTED = 1000
_LEAST_SAMPLED, _MOST_SAMPLED = 1000, 5000  # choosing takes memory for every pair of rows
_SAMPLED_A_LABEL = 5
_MOST_SKIPPED = 2000


def check_count(count: object) -> None:
    if not (type(count) is int and 1 <= count <= MAX_SUGGESTED):
        raise InputError(
            f"n must be a whole number from 1 to {MAX_SUGGESTED:,}, not {quote(count)}"
        )


def models_for(
    items: list[Item], loader: ModelLoader, model: Model, encoder: str | Path, dtype: str
) -> Models:
    """Loads the models that a classifier of these rows would use."""
    rows = FewShotTask([item._replace(choices=()) for item in items if item.has_input], ("a", "b"))
    if not rows.shots:
        raise InputError("no row has a text")
    return loader.for_task(rows, model, encoder, dtype, READOUT, kind="rows")


@dataclass(frozen=True)
class Pool:
    """`rows` holds distinct rows by their position. `seen` are rows to pass over, besides shots."""

    task: FewShotTask
    rows: dict[int, Item]
    seen: list[Item]
    count: int  # of the rows to choose

    @classmethod
    def of(
        cls, items: Iterable[Item], task: FewShotTask, count: int, skip: Collection[int] = ()
    ) -> "Pool":
        """Samples by a hash of each text, so every round finds the same rows, and their vectors."""
        size = min(max(_LEAST_SAMPLED, _SAMPLED_A_LABEL * (count + len(task.shots))), _MOST_SAMPLED)

        def key(item: Item) -> bytes:
            return hashlib.blake2b(
                ascii(task.question(item._replace(choices=()))).encode()
            ).digest()

        drawn: dict[bytes, tuple[int, Item]] = {}
        seen, total = dict[bytes, Item](), 0
        taken = set(map(key, task.shots))
        for position, item in enumerate(items):
            if not item.has_input:
                continue
            total += 1
            if position in skip:
                if key(item) not in taken and len(seen) < _MOST_SKIPPED:
                    seen[key(item)] = item
                taken.add(key(item))
            else:
                drawn.setdefault(key(item), (position, item))
            if len(drawn) > 2 * size + len(taken):
                drawn = {one: drawn[one] for one in sorted(drawn.keys() - taken)[:size]}
        rows = dict(drawn[one] for one in sorted(drawn.keys() - taken)[:size])
        if not rows:
            raise InputError("the pool has no row with a text that is not labelled already")
        if len(rows) == size < total:
            log.info("Choosing from a sample of %s of the %s rows.", f"{size:,}", f"{total:,}")
        return cls(task, rows, [*seen.values()], count)

    def choose(self, models: Models, prompt: Prompt) -> list[int]:
        """Returns the positions of the rows to label next, the most useful first."""
        task, items = self.task, [*self.rows.values()]
        vectors = TextVectors(models, prompt, task if task.shots else FewShotTask(items, ()))
        found = vectors([*items, *task.shots, *self.seen], cached=True)
        pool, shots, seen = np.split(found, np.cumsum([len(items), len(task.shots)]))
        readable = np.flatnonzero(~np.isnan(pool[:, 0]))
        if not len(readable):
            raise InputError("no row of the pool has a text that the models can read")
        labels = task.label_table if task.shots_share_classes else np.zeros((len(shots), 0), bool)
        known = np.vstack([shots, seen[~np.isnan(seen[:, 0])]])
        chosen = choose_rows(
            pool[readable], known, labels, vectors.blocks, self.count, multi_label=task.multi_label
        )
        if len(chosen) < self.count:
            warn(f"only {len(chosen):,} rows are neither labelled nor near copies of another")
        return np.array([*self.rows])[readable[chosen]].tolist()
