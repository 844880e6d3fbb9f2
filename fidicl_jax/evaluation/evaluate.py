"""Evaluates a live model into a result folder, resuming whatever is there."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from importlib import metadata
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

from fidicl_jax.data.store import Store, StoredTask
from fidicl_jax.errors import InputError, warn
from fidicl_jax.evaluation.protocol import Protocol
from fidicl_jax.evaluation.runner import Plan, Runner
from fidicl_jax.fusion.engine import Engine
from fidicl_jax.fusion.layout import Layout
from fidicl_jax.fusion.learner import Fusion, Learner, own_params
from fidicl_jax.fusion.methods import READOUT, ZERO_SHOT, Scoring, get_method, identity_of
from fidicl_jax.io import hosts, lock, progress
from fidicl_jax.io.code_hash import code_hash
from fidicl_jax.io.identity import changed_inputs, key_of, method_input, warn_of_unrecorded
from fidicl_jax.model.checkpoint import Checkpoint
from fidicl_jax.predict.readout.learner import REVISION, Readout
from fidicl_jax.results.folder import OTHER_TASK, Cell, ResultFolder, Run
from fidicl_jax.training.finetuning import FineTuner
from fidicl_jax.training.tuning import BASELINES, FineTune

_LIBRARIES = ("fidicl-jax", "jax", "jaxlib", "flax", "numpy", "sentencepiece", "seqio", "datasets")
_CUT = "results had a query or a shot cut to the length limit; their score files count them."


def make_learners(
    checkpoint: Checkpoint,
    fusions: Sequence[str],
    mesh: Mesh | None = None,
    tunings: Mapping[str, FineTune] = {},
) -> dict[str, Learner]:
    """In the layout and scoring rule of the checkpoint's record. The baselines have their own."""
    engine, record, tokenizer = (
        Engine(checkpoint.model, mesh, attention=checkpoint.attention),
        checkpoint.record,
        checkpoint.tokenizer,
    )
    layout = Layout.named(record.layout, tokenizer)
    scoring = Scoring(record.ensemble_rule, record.length_normalize)

    def make(name: str) -> Learner:
        if name in BASELINES:
            return FineTuner(engine, tokenizer, tunings.get(name) or BASELINES[name]())
        if name == READOUT:
            return Readout(Fusion(engine, ZERO_SHOT, layout, scoring)([]), tokenizer)
        method = get_method(name)
        return Fusion(engine, method, layout, scoring, own_params(checkpoint, method))

    return {name: make(name) for name in fusions}


def evaluate(
    checkpoint: Checkpoint,
    learners: Mapping[str, Learner],
    store: Store,
    protocol: Protocol,
    output: Path,
) -> None:
    """Every process calls this alike and runs the same batches. The first alone uses `output`."""
    plan = Plan(store, protocol, list(learners))
    for note in plan.notes:
        warn(note)
    with lock.holding(output):
        _evaluate(checkpoint, learners, plan, output)


def _evaluate(
    checkpoint: Checkpoint, learners: Mapping[str, Learner], plan: Plan, output: Path
) -> None:
    book = None
    if hosts.is_first():
        book = _Book(ResultFolder(output), _describe(checkpoint, plan, learners))
    done = {Cell(*cell) for cell in hosts.from_first(lambda: list(book.settle()) if book else [])}
    waiting = [(task, cell) for task, cell in plan.cells if cell not in done]
    results = Runner(plan, learners).run(waiting)
    try:
        for task, result in progress.track(results, len(waiting), "results", kept=True):
            if book:
                book.folder.add(task.name, result)
    finally:
        if book:
            book.settle()
    if book and book.cut_note:
        warn(book.cut_note)


def data_hash(task: StoredTask) -> str:
    return key_of([one.sha256 for one in task.splits.values()], task.support_sets)


def method_inputs(checkpoint: Checkpoint, name: str, learner: Learner) -> dict[str, str]:
    """What decides a fusion method's scores, beyond the checkpoint and this package."""
    if not isinstance(learner, Fusion):
        return {}
    method, code = learner.method, identity_of(learner.method)
    params = dict(learner.params or method.initial(checkpoint.model.config.d_model))
    found = code_hash(code, sorted(params.items()))
    if not code and found == code_hash(code, sorted(own_params(checkpoint, method).items())):
        return {}
    return {method_input(name): found}


def _describe(checkpoint: Checkpoint, plan: Plan, learners: Mapping[str, Learner]) -> Run:
    record, protocol = checkpoint.record, plan.protocol
    templates: dict[str, list[str]] = {}
    for task in plan.all_tasks:
        templates.setdefault(task.dataset, [])
        if task.support_sets != {}:
            templates[task.dataset].append(task.template)
    hashes = {task.name: data_hash(task) for task in plan.tasks}
    for task, cell in plan.cells:
        if cell.perturbation == OTHER_TASK:
            hashes[f"the {OTHER_TASK} shots of {task.name}"] = data_hash(plan.donor(task))
    own: dict[str, Any] = {READOUT: f"revision {REVISION}"} if READOUT in learners else {}
    notes = plan.notes
    for name, learner in learners.items():
        own |= method_inputs(checkpoint, name, learner)
        if isinstance(learner, FineTuner):
            papers = asdict(BASELINES[name]())
            changes = [f"{k}={v}" for k, v in asdict(learner.settings).items() if v != papers[k]]
            own[name] = ", ".join(changes) or "as in the paper"
            notes += [f"{name} ran with {own[name]}, unlike the paper's."] * bool(changes)
    installed = {one.name.lower(): one.version for one in metadata.distributions() if one.name}
    return Run(
        model=checkpoint.name,
        identity={
            "fingerprint": checkpoint.fingerprint,
            "layout": record.layout,
            "dtype": checkpoint.model.dtype_name,
            "ensemble_rule": record.ensemble_rule,
            "length_normalize": record.length_normalize,
            "limit": protocol.limit,
            "keep_overlap": protocol.keep_overlap,
            **own,
        },
        config={"fusion": list(learners), "store": str(plan.store.root), **asdict(protocol)},
        versions={name: installed[name] for name in _LIBRARIES if name in installed},
        templates=templates,
        data_hashes=hashes,
        query_rows={task.dataset: task.splits["validation"].source_rows for task, _ in plan.cells},
        absent=plan.absent,
        notes=notes,
        pending=[list(cell) for _, cell in plan.cells],
    )


class _Book:
    """Keeps a result folder current. Other commands may add tasks and methods to it."""

    def __init__(self, folder: ResultFolder, run: Run) -> None:
        self.folder, self.run, self.cut_note = folder, run, ""

    def settle(self) -> set[Cell]:
        """Writes the table and the record from what is on disk, and gives the finished cells."""
        run, path = self.run, self.folder.path
        if self.folder.exists():
            old = self.folder.read_run()
            scored = {result.cell.fusion for result in self.folder.results()}
            if READOUT in scored:
                old = replace(old, identity={READOUT: "revision 1"} | old.identity)
            # A method that failed before its first result may be mended.
            for name in set(run.config["fusion"]) - scored:
                old.identity.pop(method_input(name), None)
            run = _merged(old, run, path)
            used = map(method_input, scored)
            warn_of_unrecorded(path, old.identity, [name for name in used if name in run.identity])
        elif (path / "results.csv").exists() or (path / "scores").exists():
            raise InputError(f"{path} has results but no run.json; use another output folder")
        lines, cut = {}, 0
        for result in self.folder.results():
            lines[result.cell] = (*result.cell, len(result.gold), result.skipped, result.accuracy)
            cut += result.cut > 0
        self.cut_note = f"{cut:,} of {len(lines):,} {_CUT}" if cut else ""
        notes = [note for note in run.notes if not note.endswith(_CUT)] + [self.cut_note] * (
            cut > 0
        )
        pending = [
            list(cell) for cell in dict.fromkeys(map(tuple, run.pending)) if cell not in lines
        ]
        self.folder.write_run(replace(run, notes=notes, pending=pending, finished=not pending))
        self.folder.write_table(run.model, lines.values())
        return set(lines)


def _merged(old: Run, new: Run, path: Path) -> Run:
    changes = changed_inputs(old.identity, new.identity)
    changes += [
        f"the data of {name} has changed"
        for name, value in new.data_hashes.items()
        if old.data_hashes.get(name, value) != value
    ]
    if changes:
        raise InputError(f"{path} holds another run ({'; '.join(changes[:3])}); use a new folder")
    templates = old.templates | new.templates
    for task in old.templates.keys() & new.templates.keys():
        templates[task] = list(dict.fromkeys(old.templates[task] + new.templates[task]))
    return replace(
        new,
        identity=old.identity | new.identity,
        templates=templates,
        data_hashes=old.data_hashes | new.data_hashes,
        query_rows=old.query_rows | new.query_rows,
        absent={
            task: why for task, why in (old.absent | new.absent).items() if task not in templates
        },
        notes=list(dict.fromkeys(old.notes + new.notes)),
        pending=old.pending + new.pending,
    )
