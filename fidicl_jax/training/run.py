"""A whole run in its work folder: start or resume, train, pick the best checkpoint, export it."""

import json
import logging
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, Protocol

import jax
from jax.sharding import Mesh

from fidicl_jax.data.episodes import Sampler
from fidicl_jax.errors import InputError, warn
from fidicl_jax.fusion.layout import Layout
from fidicl_jax.fusion.learner import own_params
from fidicl_jax.fusion.methods import identity_of
from fidicl_jax.io import hosts, lock
from fidicl_jax.io.identity import (
    changed_inputs,
    changed_settings,
    key_of,
    method_input,
    warn_of_unrecorded,
)
from fidicl_jax.io.paths import as_path, is_remote, reaching
from fidicl_jax.model import runtime, sharding
from fidicl_jax.model.checkpoint import Checkpoint, export_checkpoint, load_checkpoint
from fidicl_jax.model.config import T5Config
from fidicl_jax.model.record import Record
from fidicl_jax.training import summary
from fidicl_jax.training.checkpoints import Checkpoints
from fidicl_jax.training.config import RunConfig
from fidicl_jax.training.feed import draw
from fidicl_jax.training.logs import VALIDATION, Logs, read_lines
from fidicl_jax.training.loop import Loop
from fidicl_jax.training.origin import Origin
from fidicl_jax.training.params import Params, Skeleton, own_of, params_of
from fidicl_jax.training.recipe import Recipe
from fidicl_jax.training.stopping import Stopped, StopRequest
from fidicl_jax.training.summary import CHECKPOINTS, EXPORT
from fidicl_jax.training.trainer import Trainer

log = logging.getLogger(__name__)

_FINGERPRINT, _PRETRAINED = "the fingerprint of ", "Model.pretrained"
Track = Callable[[Iterator[Any], int], Iterable[Any]]


def _unwatched(items: Iterator[Any], total: int) -> Iterable[Any]:
    return items


class Validator(Protocol):
    @property
    def fingerprint(self) -> str:
        """Of its data."""

    def __call__(self, checkpoint: Checkpoint, between: Callable[[], None]) -> dict[str, float]:
        """Each task's accuracy. It calls `between` often, on every process alike."""


@dataclass
class Run:
    config: RunConfig
    origin: Origin
    sampler: Sampler
    validator: Validator | None
    mesh: Mesh
    workdir: Path
    recipe: Recipe = field(default_factory=Recipe)

    def __call__(
        self,
        track: Track = _unwatched,
        compiling: Track = _unwatched,
        saved: Callable[[], None] | None = None,
    ) -> Path:
        """Gives the exported folder, or raises `Stopped`. Every process calls this alike.

        `track` is given the steps' metrics as they come, and `compiling` the programs before them.
        `saved` is called once, when the first new checkpoint is whole. Training waits for that one.
        """
        self._on_saved = saved
        with ExitStack() as stack:
            self._inputs = self._code_and_settings()
            self._check_agreed()
            self._lock = lock.FolderLock(self.workdir)
            hosts.from_first(lambda: stack.enter_context(self._lock.held()))
            start = self._open(stack, compiling)
            if start and self.config.validates_at(start) and start not in self._scores:
                self._validate(start)
            for _ in track(self._loop(start), self.config.training.steps - start):
                self._checkpoints.check()
            self._checkpoints.wait()
            return self._export()

    def _open(self, stack: ExitStack, compiling: Track) -> int:
        config = self.config
        self._scores: dict[int, float] = {}
        self._stop = StopRequest()
        self._checkpoints = Checkpoints(
            self.workdir / CHECKPOINTS, config.training.keep, self._best
        )
        stack.callback(self._finish_saving)
        start = hosts.from_first(self._find_start)
        model, params, method = self.origin.shape, None, config.episodes.method
        own = method.initial(model.d_model)
        if start:
            saved = self._checkpoints.record(start)
            self._saved_inputs = saved.get("inputs", {})
            models = {_PRETRAINED: config.model.pretrained} | self.recipe.models()
            self._inputs = self._saved_inputs | self._inputs | self._fingerprints(models)
            self._check_same(saved)
            model = T5Config(**saved["model"])
        else:
            self._inputs |= self._fingerprints(self.recipe.models())
            if config.model.pretrained:
                loaded = load_checkpoint(config.model.pretrained, mesh=self.mesh, cached=True)
                model, params = loaded.model.config, params_of(loaded.model)
                own = own_params(loaded, method)
                self._inputs[_FINGERPRINT + _PRETRAINED] = loaded.fingerprint
            self._check_agreed()  # again, as each host's cache may hold another commit of a model
            self._saved_inputs = self._inputs

        dtype = runtime.resolve_dtype(config.training.dtype, training=True)
        layout = Layout.named(self.origin.layout, self.origin.tokenizer)
        memory = hosts.from_first(runtime.training_bytes)
        cpu = jax.default_backend() == "cpu"
        self._trainer = trainer = Trainer(
            config, model, layout, self.mesh, dtype, memory, cpu=cpu, recipe=self.recipe
        )
        finished = start == config.training.steps
        drawn = partial(draw, self.sampler, config.episodes.count)
        blanks = [] if finished else trainer.choose_shapes(drawn)
        largest = max(trainer.batcher.shapes, key=lambda shape: shape.places)
        remat = trainer.remat_for(largest.places)
        batches = f"; micro-batches of up to {largest.rows} rows of {largest.length} tokens"
        batches += f", recomputing {remat.name.lower()}" if remat else ""
        log.info(
            "%s %s on %s, in %s%s.",
            f"Resuming from step {start:,} of" if start else "Training",
            self.recipe.name or config.episodes.fusion,
            " x ".join(f"{axis} {size}" for axis, size in self.mesh.shape.items()),
            dtype.name,
            "" if self.recipe.name else batches,  # a recipe may make its own
        )
        if start:
            state = self._checkpoints.state(start, trainer.step.abstract)
        else:
            params = (params or trainer.random_params()) | trainer.placed(own)
            state = trainer.step.start(self.recipe.start(trainer, params))
        if trainer.compiles_ahead and not finished:
            deque(compiling(trainer.step.compile(blanks), len(blanks) + 1), maxlen=0)
        self._stop.poll()  # which compiles too, on several hosts
        stack.enter_context(self._stop.listening())
        lines = hosts.from_first(lambda: read_lines(self.workdir / VALIDATION, start))
        self._scores |= {line["step"]: line["accuracy"] for line in lines}
        self._logs = Logs(self.workdir, start, stack) if hosts.is_first() else None
        self._write_summary(None)
        ceiling = runtime.matmul_ceiling(dtype).best * self.mesh.size
        self._loop = Loop(
            trainer, self.sampler, state, self._logs, self._stop, self._pause, ceiling
        )
        return start

    def _meaning(self) -> dict[str, Any]:
        return json.loads(json.dumps(self.config.meaning() | self.recipe.settings())) | {
            **({"the recipe": self.recipe.name} if self.recipe.name else {}),
            "the layout": self.origin.layout,
            "the tokenizer": self.origin.tokenizer.fingerprint,
            "the hash of the training data": self.sampler.fingerprint,
            "the hash of the validation data": self.validator and self.validator.fingerprint,
        }

    def _code_and_settings(self) -> dict[str, Any]:
        """What a resumed run must keep, apart from `_meaning`, whose hash studies have stored."""
        method = self.config.episodes.method
        code = {method_input(method.name): found} if (found := identity_of(method)) else {}
        return code | getattr(self.validator, "inputs", {})

    def _fingerprints(self, models: dict[str, str | None]) -> dict[str, str]:
        """Of those in local folders. A resumed run needs none, so it fetches and demands none."""
        found = {}
        for setting, name in models.items():
            if name and not is_remote(name) and as_path(name).expanduser().is_dir():
                with suppress(InputError):
                    found[_FINGERPRINT + setting] = load_checkpoint(
                        name, mesh=self.mesh
                    ).fingerprint
        return found

    def _check_agreed(self) -> None:
        """Each process uploads its slice of a batch, so all must build the same one."""
        own = json.loads(json.dumps(self.config.settings() | self._meaning() | self._inputs))
        del own["Training.workdir"]  # which each host may mount elsewhere
        changes = changed_settings(hosts.from_first(lambda: own), own)
        if jax.process_count() > 1 and hosts.largest(len(changes)):
            detail = f"; on the first, {'; '.join(changes)} here" if changes else ""
            raise InputError(f"the processes have different settings or data{detail}")

    def _find_start(self) -> int:
        with reaching(self.workdir):
            if not self._checkpoints.steps and (self.workdir / EXPORT).exists():
                raise InputError(
                    f"{self.workdir} has an export but no checkpoint, and a new run would replace "
                    "it; name another work folder"
                )
        if not is_remote(self.workdir):
            for unfinished in self.workdir.glob(f".{EXPORT}-*"):
                shutil.rmtree(unfinished)
        return max(self._checkpoints.steps, default=0)

    def _check_same(self, saved: dict[str, Any]) -> None:
        plain = {"the recipe": "meta-training"}
        changes = changed_settings(plain | saved["meaning"], plain | self._meaning())
        if changes := changes or changed_inputs(self._saved_inputs, self._inputs):
            raise InputError(
                f"{self.workdir} holds another run ({'; '.join(changes)}); "
                "restore the settings, or name another work folder"
            )
        if saved["step"] > self.config.training.steps:
            raise InputError(f"{self.workdir} is at step {saved['step']:,}, past Training.steps")
        warn_of_unrecorded(self.workdir, self._saved_inputs, self._inputs)

    def _pause(self, step: int, signal: int) -> None:
        self._lock.check()
        # The log goes first: a resume cuts off lines past its checkpoint, but cannot make any up.
        if self._logs:
            self._logs.flush()
        self._saved_inputs = self._inputs
        record = {
            "inputs": self._inputs,
            "meaning": self._meaning(),
            "settings": self.config.settings(),
            "model": asdict(self._trainer.skeleton.config),
        }
        self._checkpoints.save(step, self._loop.state, record)
        if self._on_saved:
            self._checkpoints.wait()
            self._on_saved()
            self._on_saved = None
        if signal:
            self._checkpoints.wait()
            raise Stopped(step, signal)
        if self.config.validates_at(step):
            self._checkpoints.wait()
            self._validate(step)

    def _validate(self, step: int) -> None:
        def between() -> None:
            if signal := self._stop.poll():
                raise Stopped(step, signal)

        assert self.validator
        state, trainer = self._loop.state, self._trainer
        params = trainer.skeleton.cast(state.trainable | state.frozen, trainer.dtype)
        tasks = self.validator(self._checkpoint(params, step), between)
        self._scores[step] = accuracy = fmean(tasks.values())
        if self._logs:
            self._logs.add(VALIDATION, {"step": step, "accuracy": accuracy, "tasks": tasks})
        log.info("Step %s: validation accuracy %.1f%%.", f"{step:,}", 100 * accuracy)

    def _best(self) -> int | None:
        """The earliest, on a tie."""
        return max(sorted(self._scores), key=self._scores.__getitem__, default=None)

    def _export(self) -> Path:
        last = self.config.training.steps
        step, state = self._best() or last, self._loop.state
        if step not in self._checkpoints.steps:
            warn(f"the best checkpoint, of step {step:,}, has been deleted; exporting the last")
            step = last
        params = state.trainable | state.frozen
        if step != last:
            for array in jax.tree.leaves(state):  # to make room
                array.delete()
            params = self._checkpoints.params(step, self._trainer.step.abstract)
        checkpoint = self._checkpoint(params, step)
        export_checkpoint(checkpoint, self.workdir / EXPORT)
        about = {"step": step, "validation": self._scores.get(step), "run": key_of(self._meaning())}
        system = checkpoint.record.system
        self._write_summary(about | ({"system": system} if system else {}))
        log.info("Exported step %s to %s.", f"{step:,}", self.workdir / EXPORT)
        return self.workdir / EXPORT

    def _checkpoint(self, params: Params, step: int) -> Checkpoint:
        method = self.config.episodes.method
        fusion = None if method.shots == "ignored" else method.name
        params, system = self.recipe.exported(self._trainer, params, step)
        record = Record(fusion=fusion, layout=self.origin.layout, system=system)
        model = Skeleton(self._trainer.skeleton.config).model(params)
        own = {name: sharding.download(value) for name, value in own_of(params).items()}
        return Checkpoint(str(self.workdir), model, self.origin.tokenizer, record, "", own)

    def _write_summary(self, exported: dict[str, Any] | None) -> None:
        if hosts.is_first():
            settings, absent = self.config.settings() | self.recipe.settings(), self.sampler.absent
            began = {"layout": self.origin.layout, "inputs": self._saved_inputs}
            summary.write(
                self.workdir, settings=settings, absent=absent, exported=exported, **began
            )

    def _finish_saving(self) -> None:
        """After a failure, a save that is under way is still good. Its own failure is not news."""
        with suppress(InputError):
            if jax.process_count() == 1:  # others may be gone, and a save would wait for them
                self._checkpoints.wait()
