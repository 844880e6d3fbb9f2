"""Scores learners into a result folder, resuming whatever is there."""

import sys
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, replace
from importlib import metadata
from pathlib import Path

from fidicl_jax.data.metrics import ACCURACY, METRICS
from fidicl_jax.data.store import Store
from fidicl_jax.errors import InputError, warn
from fidicl_jax.evaluation import caveats
from fidicl_jax.evaluation.protocol import Protocol
from fidicl_jax.evaluation.runner import CellPlan, Runner
from fidicl_jax.fusion.methods import READOUT
from fidicl_jax.io import hosts, lock, progress
from fidicl_jax.io.code_hash import code_hash
from fidicl_jax.io.identity import check_same_run, data_hash, method_input
from fidicl_jax.learners.base import Learner
from fidicl_jax.model.checkpoint import Checkpoint
from fidicl_jax.results.folder import (
    OTHER_TASK,
    Cell,
    EvaluationRecord,
    Result,
    ResultFolder,
    Row,
    metric_key,
    write_table,
)

_LIBRARIES = ("fidicl-jax", "jax", "jaxlib", "flax", "numpy", "sentencepiece", "seqio", "datasets")
# These settings are recorded only where they are not at their defaults.
_USUAL = {name: getattr(Protocol, name) for name in ("pool", "split", "beams", "max_new_tokens")}
_CUT = "results had a query or a shot cut to the length limit; their score files count them."
_DROPPED = "results had shots dropped to fit the model's context; their score files count them."


def evaluate_learners(
    checkpoint: Checkpoint,
    learners: Mapping[str, Learner],
    store: Store,
    protocol: Protocol,
    output: Path,
) -> list[Row]:
    """Scores the protocol's cells that `output` lacks, and returns all the rows of its table.

    Every process calls this alike and runs the same batches. The first alone uses `output`.
    """
    generators = [name for name, learner in learners.items() if learner.can_generate]
    plan = CellPlan(store, protocol, list(learners), generators)
    notes = plan.notes + hosts.from_first(lambda: list(caveats.of(checkpoint, plan)))
    for note in notes:
        warn(note)
    record = _describe(checkpoint, plan, learners, notes)
    writer = ResultWriter(ResultFolder(output), record, plan)
    with lock.holding(output):
        done = {Cell(*cell) for cell in hosts.from_first(writer.resume)}
        waiting = [(task, cell) for task, cell in plan.cells if cell not in done]
        hosts.from_first(lambda: _add_samples(writer.folder, plan))
        results = Runner(plan, learners).run(waiting)
        try:
            for task, result in progress.track(results, len(waiting), "results", kept=True):
                if hosts.is_first():
                    writer.add(task.name, result)
        finally:
            if hosts.is_first():
                writer.sync()
    for note in writer.cut_notes:
        warn(note)
    return hosts.from_first(writer.table_rows)


def _add_samples(folder: ResultFolder, plan: CellPlan) -> None:
    known = {(sample.task, sample.template) for sample in folder.samples()}
    for name, task in {task.name: task for task, _ in plan.cells}.items():
        if (task.dataset, task.template) not in known:
            folder.add_sample(name, plan.data[name].sample(plan.protocol.limit))


def _describe(
    checkpoint: Checkpoint, plan: CellPlan, learners: Mapping[str, Learner], notes: list[str]
) -> EvaluationRecord:
    """Returns the record of this evaluation alone, with every cell still pending."""
    record, protocol = checkpoint.record, plan.protocol
    templates: dict[str, list[str]] = {task.dataset: [] for task in plan.all_tasks}
    for task in plan.all_tasks:
        if task.support_sets != {}:
            templates[task.dataset].append(task.template)
    hashes = {task.name: data_hash(task, protocol.split) for task in plan.tasks}
    for name in {task.name: None for task, _ in plan.cells}:
        if metrics := plan.data[name].metrics:
            hashes[metric_key(name)] = ", ".join(metric.name for metric in metrics)
            if own := [one.function for one in metrics if one.name not in METRICS]:
                python = "{}.{}".format(*sys.version_info)  # each has its own bytecode
                hashes[f"the hash of {metric_key(name)} in Python {python}"] = code_hash(*own)
    for task, cell in plan.cells:
        if cell.perturbation == OTHER_TASK:
            hashes[f"the {OTHER_TASK} shots of {task.name}"] = data_hash(plan.donor(task))
    identity = {
        "fingerprint": checkpoint.fingerprint,
        "layout": record.layout,
        "dtype": checkpoint.model.dtype_name,
        "ensemble_rule": record.ensemble_rule,
        "length_normalize": record.length_normalize,
        "limit": protocol.limit,
        "keep_overlap": protocol.keep_overlap,
    }
    identity |= {n: value for n in _USUAL if (value := getattr(protocol, n)) != _USUAL[n]}
    for learner in learners.values():
        identity |= learner.identity(checkpoint)
    installed = {dist.name.lower(): dist.version for dist in metadata.distributions() if dist.name}
    return EvaluationRecord(
        model=checkpoint.name,
        identity=identity,
        config={
            "fusion": [*learners],
            "store": str(plan.store.root.absolute()),
            **asdict(protocol),
        },
        versions={name: installed[name] for name in _LIBRARIES if name in installed},
        templates=templates,
        data_hashes=hashes,
        query_rows={
            task.dataset: task.splits[protocol.split].source_rows for task, _ in plan.cells
        },
        absent=plan.absent,
        notes=notes + [note for learner in learners.values() for note in learner.notes()],
        pending=[cell for _, cell in plan.cells],
    )


class ResultWriter:
    """Adds an evaluation's results to a folder, and keeps its table and record in step."""

    def __init__(self, folder: ResultFolder, record: EvaluationRecord, plan: CellPlan) -> None:
        self.folder, self.record = folder, record
        self._tasks = {task.name: task.dataset for task, _ in plan.cells}
        self._rows: dict[Cell, Row] = {}
        self._losses: Counter[str] = Counter()  # results, by the note that applies to them

    def resume(self) -> list[Cell]:
        """Takes over what the folder holds, if it is the same run, and returns the scored cells."""
        folder = self.folder
        if not folder.exists() and (folder.table.exists() or (folder.path / "scores").exists()):
            raise InputError(
                f"{folder.path} has results but no run.json; use another output folder"
            )
        if folder.exists():
            old = folder.read_record()
            # A task's templates are averaged, so even new ones must have the old ones' metrics.
            planned = {
                task: self.record.data_hashes.get(metric_key(name), ACCURACY)
                for name, task in self._tasks.items()
            }
            for result in folder.results():
                self._count(result)
                if (task := result.cell.task) in planned:
                    before = {metric_key(task): ", ".join(result.metrics) or ACCURACY}
                    check_same_run(folder.path, before, {metric_key(task): planned[task]})
            self.record = _merged(old, self.record, {c.fusion for c in self._rows}, folder.path)
            # A user's templates all read the same rows. P3's do not.
            for task in (t for n, t in self._tasks.items() if n == t or n.startswith(f"{t}:")):
                key, rows = f"the number of rows of {task}", self.record.query_rows[task]
                check_same_run(folder.path, {key: old.query_rows.get(task, rows)}, {key: rows})
        self.sync()
        return list(self._rows)

    def add(self, seqio_name: str, result: Result) -> None:
        """Writes a score file. The table and the record wait for `sync`."""
        self.folder.add(seqio_name, result)
        self._count(result)

    def sync(self) -> None:
        """Writes run.json and results.csv for the results so far."""
        notes = [
            note for note in self.record.notes if not note.endswith((_CUT, _DROPPED))
        ] + self.cut_notes
        pending = [cell for cell in dict.fromkeys(self.record.pending) if cell not in self._rows]
        record = replace(self.record, notes=notes, pending=pending, finished=not pending)
        self.folder.write_record(record)
        write_table(self.folder.table, self.table_rows())

    def table_rows(self) -> list[Row]:
        return [self._rows[cell] for cell in sorted(self._rows)]

    @property
    def cut_notes(self) -> list[str]:
        return [f"{n:,} of {len(self._rows):,} {note}" for note, n in self._losses.items() if n]

    def _count(self, result: Result) -> None:
        self._rows[result.cell] = result.table_row(self.record.model)
        self._losses.update({_CUT: result.cut > 0, _DROPPED: result.dropped > 0})


def _merged(
    old: EvaluationRecord, new: EvaluationRecord, scored: set[str], path: Path
) -> EvaluationRecord:
    """Joins a folder's record to a new one of the same run. The methods `scored` have results."""
    identity = dict(old.identity)
    if READOUT in scored:
        identity.setdefault(READOUT, "revision 1")  # which recorded none
    # A method that failed before its first result may be mended.
    for key in map(method_input, set(new.config["fusion"]) - scored):
        identity.pop(key, None)
        if key in new.identity:
            identity[key] = new.identity[key]
    check_same_run(path, _USUAL | identity, _USUAL | new.identity)
    check_same_run(path, old.data_hashes, new.data_hashes, part="the data")
    templates = {
        task: list(dict.fromkeys(old.templates.get(task, []) + new.templates.get(task, [])))
        for task in old.templates | new.templates
    }
    absent = old.absent | new.absent
    return replace(
        new,
        identity=identity | new.identity,
        templates=templates,
        data_hashes=old.data_hashes | new.data_hashes,
        query_rows=old.query_rows | new.query_rows,
        absent={task: remedy for task, remedy in absent.items() if task not in templates},
        notes=list(dict.fromkeys(old.notes + new.notes)),
        pending=old.pending + new.pending,
    )
