"""Settings as numbers and categories. All scaling is fitted on the training records alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.sparse
from jaxtyping import Bool, Float, Int

from fidicl_jax.crosstask.forecast.records import Records, number

Mask = Bool[np.ndarray, " records"]


class DesignMatrix(NamedTuple):
    codes: Int[np.ndarray, "records categories"]  # of all the columns' values, numbered together
    seen: Bool[np.ndarray, "records categories"]  # in training. An unseen value counts for nothing.
    numbers: Float[np.ndarray, "records numbers"]

    def matrix(self) -> scipy.sparse.csr_array:
        rows = np.nonzero(self.seen)[0]
        shape = len(self.codes), self.codes.max(initial=0) + 1
        hot = scipy.sparse.csr_array((np.ones(len(rows)), (rows, self.codes[self.seen])), shape)
        both = scipy.sparse.hstack([hot, scipy.sparse.csr_array(self.numbers)], "csr")
        # scikit-learn's trees take only 32-bit indices.
        both.indices, both.indptr = both.indices.astype(np.int32), both.indptr.astype(np.int32)
        return both


@dataclass(frozen=True)
class Problem:
    """What a model learns from. A "system" is all of a record's settings but its task."""

    codes: Int[np.ndarray, "records categories"]
    numbers: Float[np.ndarray, "records numbers"]
    scores: Float[np.ndarray, " records"]
    task: Int[np.ndarray, " records"] | None
    system: Int[np.ndarray, " records"] | None

    @classmethod
    def of(cls, records: Records, names: Sequence[str], task: str | None) -> "Problem":
        """Encodes the columns `names`. Positive numbers that span a decade also get their log."""
        codes, numbers, count = [], [], 0
        for name in names:
            values, places = np.unique(records.columns[name], return_inverse=True)
            parsed = np.array([number(value) for value in values])
            if name == task or np.isnan(parsed[values != ""]).any() or not any(values):
                codes.append(places + count)
                count += len(values)
            else:
                numbers.append(parsed[places])
                if np.nanmax(parsed) >= 10 * np.nanmin(parsed) > 0:
                    numbers.append(np.log(parsed)[places])
        tasks = systems = None
        if task:
            tasks = records.groups([task])
            # Columns that follow from the task, such as its metric, are not the system's.
            others = [n for n in names if records.groups([task, n]).max() > tasks.max()]
            systems = records.groups(others)
        size = len(records.scores)
        columns = np.array(codes, np.int32).reshape(-1, size), np.array(numbers).reshape(-1, size)
        return cls(columns[0].T, columns[1].T, records.scores, tasks, systems)

    def features(self, train: Mask) -> DesignMatrix:
        """Standardises the numbers by the training records. A blank counts as the mean."""
        known = np.ma.masked_invalid(self.numbers[train])
        spread = known.std(0).filled(0)
        scaled = (self.numbers - known.mean(0).filled(0)) / np.where(spread > 0, spread, np.inf)
        seen = np.isin(self.codes, self.codes[train])
        return DesignMatrix(self.codes, seen, np.nan_to_num(scaled).astype(np.float32))
