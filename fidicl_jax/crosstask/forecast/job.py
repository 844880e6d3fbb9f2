"""A whole forecast: reads a table of experiments, then cross-validates, predicts or searches."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fidicl_jax.crosstask.forecast import bigbench, validation
from fidicl_jax.crosstask.forecast.baselines import BASELINES, BY_SYSTEM, Regressor
from fidicl_jax.crosstask.forecast.features import Problem
from fidicl_jax.crosstask.forecast.mlp import Mlp
from fidicl_jax.crosstask.forecast.records import MAX_RECORDS, Records, number
from fidicl_jax.crosstask.forecast.small_bench import GREEDY, SmallBench
from fidicl_jax.data.tables import ReadOptions, check_output, open_table, write_with_columns
from fidicl_jax.errors import InputError, quote, unknown, warn
from fidicl_jax.io.outputs import claimed
from fidicl_jax.model import runtime

log = logging.getLogger(__name__)

MLP = "mlp"


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """What to learn from a table with one experiment a row. `run` does it.

    Attributes:
        records: the table, which `reading` says how to read.
        target: the column to predict, from the columns in `features` or else all the others.
        keep: filters such as "task=avg_*" that a row must match. It must match none in `drop`.
        task_column: by default, the column called subtask or task.
        predictors: their names, or ["all"]. The first one also predicts and searches.
        group_by: rows that agree in these columns share a fold. `split` names such a list.
        predict: a table of settings that were never run, whose predictions go to `output`.
        small_bench: finds this many telling tasks by `search`, in place of cross-validation.
        tries: the sets of tasks that the random search scores.
        dev_family: the model family that guides the search. `test_family` is hidden from it.
    """

    records: Path
    reading: ReadOptions = field(default_factory=ReadOptions)
    target: str = "score"
    features: Sequence[str] = ()
    keep: Sequence[str] = ()
    drop: Sequence[str] = ()
    task_column: str | None = None
    predictors: Sequence[str] = (MLP,)
    mlp: Mlp = field(default_factory=Mlp)
    group_by: Sequence[str] = ()
    split: str = ""
    folds: int = 10
    predict: Path | None = None
    output: Path | None = None
    small_bench: int | None = None
    search: str = GREEDY
    tries: int = 5000
    family_column: str = "model_family"
    dev_family: str | None = None
    test_family: str | None = None

    def __post_init__(self) -> None:
        if bool(self.predict) != bool(self.output):
            raise InputError("--predict and --output go together")
        if self.split and self.group_by:
            raise InputError("give --split or --group-by, not both")
        if self.small_bench and (self.predict or self.split or self.group_by):
            raise InputError("--small-bench does not go with --predict, --split or --group-by")

    @runtime.compile_cache()
    def run(self) -> dict[str, Any]:
        """Returns the figures that `fidicl forecast --json` prints, and writes any `output`.

        Raises:
            InputError: a table cannot be read, a name is unknown, or there are too few records.
        """
        regressors = self._regressors()
        first = next(iter(regressors.values()))
        if self.output:
            check_output(self.output)
        with claimed(self.output, inputs=[self.records, self.predict]):
            records = Records.read(self.records, self.target, self.reading, self.keep, self.drop)
            records = bigbench.filtered(records, self.target)
            features = list(dict.fromkeys(map(records.name, self.features or records.columns)))
            task = records.name(self.task_column) if self.task_column else records.task_column
            log.info("Features: %s.", ", ".join(features))
            problem = Problem.of(records, features, task)
            found = {"records": len(records.scores), "features": features}
            if self.small_bench:
                return found | self._search(self.small_bench, records, problem, task, first)
            self._write_predictions(records, features, task, first)
        columns = self.group_by or bigbench.SPLITS.get(self.split, ())
        groups = records.groups(columns) if columns else np.arange(len(records.scores))
        folds = validation.folds(groups, self.folds)
        scores = {n: validation.cross_validate(problem, r, folds) for n, r in regressors.items()}
        found |= next(iter(scores.values()))
        return found | {"folds": len(folds), "group_by": list(columns), "predictors": scores}

    def _regressors(self) -> dict[str, Regressor]:
        known: dict[str, Regressor] = {MLP: self.mlp, **BASELINES}
        names = list(known) if list(self.predictors) == ["all"] else self.predictors
        if bad := [name for name in names if name not in known]:
            raise unknown("predictor", bad[0], known)
        return {name: known[name] for name in names}

    def _write_predictions(
        self, records: Records, features: list[str], task: str | None, regressor: Regressor
    ) -> None:
        if not (self.predict and self.output):
            return
        wanted = {name: [name] for name in (*features, task) if name}
        reading = ReadOptions(encoding=self.reading.encoding)
        table = open_table(self.predict, wanted, {}, reading, MAX_RECORDS + 1)
        joined, count = records.with_unrun(table), len(records.scores)
        for name in features:
            old, new = ({*cells} - {""} for cells in np.split(joined.columns[name], [count]))
            if unseen := sorted(value for value in new - old if np.isnan(number(value))):
                value = quote(unseen[0])
                if name != task and np.isfinite([*map(number, old)]).all():
                    raise InputError(
                        f"{self.predict}: {name} is a number in the records, unlike {value}"
                    )
                warn(f"no record has the {name} {value}, so the forecast knows nothing of it")
        problem = Problem.of(joined, features, task)
        systems = problem.system if regressor in map(BASELINES.get, BY_SYSTEM) else None
        if systems is not None and (rows := (systems[count:] > systems[:count].max()).sum()):
            warn(f"{rows:,} rows mix their settings anew, so this predictor goes by the task alone")
        predictions = validation.predict_unrun(problem, regressor).tolist()
        with write_with_columns(self.output, table, {"prediction": pa.float64()}) as write:
            for row, prediction in zip(table, predictions, strict=True):
                write(row, prediction)
        log.info("Wrote %s.", self.output)

    def _search(
        self, size: int, records: Records, problem: Problem, task: str | None, regressor: Regressor
    ) -> dict[str, Any]:
        if task is None:
            raise InputError("the search needs each record's task; name it with --task-column")
        families = records.columns[records.name(self.family_column)]
        by_size = [name for name, _ in Counter(families).most_common()]
        given, preferred = (self.dev_family, self.test_family), ["GPT", "Gopher", *by_size]
        spare = (name for name in dict.fromkeys(preferred) if name in by_size and name not in given)
        dev, test = (name or next(spare, "") for name in given)
        bench = SmallBench(problem, regressor, records.columns[task], families)
        tasks = bench.search(size, self.search, dev, test, self.tries)
        return {"tasks": tasks, "dev_family": dev, "test_family": test, "r2": bench.test_r2(tasks)}
