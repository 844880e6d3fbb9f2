"""Scores learners into a result folder, resuming whatever is there."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, replace
from importlib import metadata
from pathlib import Path
from typing import Any

from fidicl_jax.data.store import Store
from fidicl_jax.errors import InputError, warn
from fidicl_jax.evaluation.protocol import PUBLISHED, Protocol
from fidicl_jax.evaluation.runner import CellPlan, Runner
from fidicl_jax.fusion.methods import READOUT
from fidicl_jax.io import hosts, lock, progress
from fidicl_jax.io.identity import check_same_run, data_hash, method_input
from fidicl_jax.learners.base import Learner
from fidicl_jax.model.checkpoint import Checkpoint
from fidicl_jax.results.folder import (
    COLUMNS,
    OTHER_TASK,
    Cell,
    EvaluationRecord,
    Result,
    ResultFolder,
    write_csv,
)

_LIBRARIES = ("fidicl-jax", "jax", "jaxlib", "flax", "numpy", "sentencepiece", "seqio", "datasets")
_CUT = "results had a query or a shot cut to the length limit; their score files count them."
_DROPPED = "results had shots dropped to fit the model's context; their score files count them."


def evaluate_learners(
    checkpoint: Checkpoint,
    learners: Mapping[str, Learner],
    store: Store,
    protocol: Protocol,
    output: Path,
) -> list[list[Any]]:
    """Scores the protocol's cells that `output` lacks, and returns all the rows of its table.

    Every process calls this alike and runs the same batches. The first alone uses `output`.
    """
    plan = CellPlan(store, protocol, list(learners))
    for note in plan.notes:
        warn(note)
    writer = ResultWriter(ResultFolder(output), _describe(checkpoint, plan, learners))
    with lock.holding(output):
        done = {Cell(*cell) for cell in hosts.from_first(writer.resume)}
        waiting = [(task, cell) for task, cell in plan.cells if cell not in done]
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


def _describe(
    checkpoint: Checkpoint, plan: CellPlan, learners: Mapping[str, Learner]
) -> EvaluationRecord:
    """Returns the record of this evaluation alone, with every cell still pending."""
    record, protocol = checkpoint.record, plan.protocol
    templates: dict[str, list[str]] = {task.dataset: [] for task in plan.all_tasks}
    for task in plan.all_tasks:
        if task.support_sets != {}:
            templates[task.dataset].append(task.template)
    hashes = {task.name: data_hash(task) for task in plan.tasks}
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
    identity |= {} if protocol.pool == PUBLISHED else {"pool": protocol.pool}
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
        query_rows={task.dataset: task.splits["validation"].source_rows for task, _ in plan.cells},
        absent=plan.absent,
        notes=plan.notes + [note for learner in learners.values() for note in learner.notes()],
        pending=[cell for _, cell in plan.cells],
    )


class ResultWriter:
    """Adds an evaluation's results to a folder, and keeps its table and record in step."""

    def __init__(self, folder: ResultFolder, record: EvaluationRecord) -> None:
        self.folder, self.record = folder, record
        self._rows: dict[Cell, tuple[Any, ...]] = {}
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
            for result in folder.results():
                self._count(result)
            self.record = _merged(old, self.record, {c.fusion for c in self._rows}, folder.path)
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
        write_csv(self.folder.table, [COLUMNS, *self.table_rows()])

    def table_rows(self) -> list[tuple[Any, ...]]:
        return sorted(self._rows.values())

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
    usual = {"pool": PUBLISHED}
    check_same_run(path, usual | identity, usual | new.identity)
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
