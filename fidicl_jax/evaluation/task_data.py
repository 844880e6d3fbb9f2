"""One template's queries, shots and metrics, as an evaluation reads them from the store."""

import hashlib
from collections import Counter
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import islice

import numpy as np

from fidicl_jax.data import metrics
from fidicl_jax.data.examples import Example
from fidicl_jax.data.metrics import Metric
from fidicl_jax.data.store import ANY_SEED, Store, StoredTask
from fidicl_jax.data.strategies import distinct
from fidicl_jax.errors import InputError
from fidicl_jax.evaluation.protocol import VALIDATION, draws_from_train
from fidicl_jax.results.folder import COLUMNS
from fidicl_jax.results.sample import Query, QuerySample

_SHOWN, _CHARACTERS = 200, 800  # the queries whose text a result folder keeps, and its length


class TaskData:
    """Reads the queries and shots of one template of one task from the token store."""

    def __init__(self, store: Store, task: StoredTask, split: str = VALIDATION) -> None:
        self.store, self.task, self.split = store, task, split
        self.text = lru_cache(4096)(store.tokenizer.decode)  # of a target or a choice

    @cached_property
    def generates(self) -> bool:
        """Whether the queries have no choices, so that their answers must be generated."""
        return not any(query.choices for query in self.store.open(self.task, self.split))

    @cached_property
    def metrics(self) -> list[Metric]:
        """The task's metrics, or none if that is only the accuracy of ranking."""
        names = self.task.metrics or (metrics.OF_GENERATION if self.generates else ())
        if not self.generates and list(names) == [metrics.ACCURACY]:
            return []
        found = [metrics.find(self.task.dataset, name) for name in names]
        for name, function in found:
            is_own = function is not metrics.METRICS.get(name)
            if is_own and name in ("run", *COLUMNS, *metrics.METRICS):
                raise InputError(f"results have a column {name} already; rename that function")
        return found

    def sample(self, limit: int | None) -> QuerySample:
        """Describes the queries for the result folder, with the text of some."""
        queries, _ = self.queries(limit)
        targets = [self.text(query.target) for query in queries]
        always = [Counter(targets).most_common(1)[0][0]] * len(targets)
        majority = {metrics.ACCURACY: targets.count(always[0]) / len(targets)}
        for metric in self.metrics:
            with suppress(InputError):  # a correlation, say, is undefined for constant answers
                majority[metric.name] = float(np.nan_to_num(metric(targets, always)))
        # A score file knows a query only by its row, so the row must have no other.
        counts = Counter(query.row for query in queries)
        single = (query for query in queries if counts[query.row] == 1)
        shown = [
            Query(
                query.row or 0,
                _shortened(self.store.tokenizer.decode(query.input)),
                [_shortened(self.text(choice)) for choice in query.choices],
                _shortened(self.text(query.target)),
            )
            for query in sorted(single, key=lambda query: _sample_rank(query.row or 0))[:_SHOWN]
        ]
        task, receipt = self.task, self.task.splits[self.split]
        return QuerySample(
            task=task.dataset,
            template=task.template,
            hashes=[receipt.key, receipt.sha256],
            majority=majority,
            queries=shown,
        )

    def queries(self, limit: int | None) -> tuple[list[Example], int]:
        """Returns the queries that can be scored, or a sample, and how many cannot be."""
        file = self.store.open(self.task, self.split)
        usable = np.flatnonzero((file.gold >= 0) | self.generates).tolist()
        skipped = self.task.splits[self.split].skipped + len(file) - len(usable)
        if limit is not None:
            # By source row, so that all templates get the same sample, and a larger one holds it.
            usable = sorted(sorted(usable, key=lambda i: _sample_rank(file.source_rows[i]))[:limit])
        return [file[index] for index in usable], skipped

    def supports(self, shots: int, seed: int) -> list[Example] | None:
        """Returns the shots for `seed`, or None if the task has no set so large.

        They come from the task's published sets if it has any, and from its train split if not.
        A smaller set is the start of a larger one.
        """
        sets = self.task.support_sets
        if sets is None or draws_from_train(self.task):
            if "train" not in self.task.splits:
                return None
            file = self.store.open(self.task, "train")
            order = np.random.default_rng(seed).permutation(len(file)).tolist()
            found = list(islice(distinct(map(file.__getitem__, order)), shots))
        else:
            size = min((int(size) for size in sets if int(size) >= shots), default=None)
            if size is None:
                return None
            rows = sets[str(size)].get(ANY_SEED) or sets[str(size)].get(str(seed))
            if rows is None:
                seeds = ", ".join(sets[str(size)])
                raise InputError(f"{self.task.dataset} has supports for seeds {seeds}, not {seed}")
            found = [self._by_row[row] for row in rows[:shots] if row in self._by_row]
        return found if len(found) == shots else None

    @cached_property
    def _by_row(self) -> dict[int | None, Example]:
        return {shot.row: shot for shot in self.store.open(self.task, "support")}


def _shortened(text: str) -> str:
    """Keeps both ends, since a template may ask its question at either."""
    half = _CHARACTERS // 2
    return text if len(text) <= _CHARACTERS else f"{text[:half]} […] {text[-half:]}"


def _sample_rank(row: int) -> bytes:
    return hashlib.blake2s(str(row).encode(), digest_size=8).digest()
