"""The training loop: start or resume, take steps, save, validate, and export the best step."""

import logging
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax

from fidicl_jax.fusion.layout import Layout
from fidicl_jax.fusion.scorer import own_params
from fidicl_jax.io import hosts, progress
from fidicl_jax.io.identity import key_of
from fidicl_jax.model import runtime
from fidicl_jax.model.checkpoint import Checkpoint, export_checkpoint, load_checkpoint
from fidicl_jax.model.config import T5Config
from fidicl_jax.model.record import Record
from fidicl_jax.training import feed
from fidicl_jax.training.checkpoints import quiet_orbax
from fidicl_jax.training.job import FINGERPRINT, PRETRAINED, TrainingJob
from fidicl_jax.training.params import Params, as_checkpoint, params_of
from fidicl_jax.training.step import State
from fidicl_jax.training.stepping import FinishedStep, StepMetrics, take_steps
from fidicl_jax.training.stopping import StopRequest
from fidicl_jax.training.summary import EXPORT
from fidicl_jax.training.trainer import Trainer
from fidicl_jax.training.work_folder import WorkFolder

log = logging.getLogger(__name__)

OnStep = Callable[[StepMetrics], object]


def train(job: TrainingJob, workdir: Path, on_step: OnStep | None = None) -> None:
    """Trains in `workdir`, from its latest checkpoint if any. Every process calls this alike.

    Raises:
        Stopped: a signal came, and the run has been saved.
    """
    config, stop = job.config, StopRequest()
    with quiet_orbax(), ExitStack() as stack:
        folder = WorkFolder(workdir, job, stack)
        trainer, state = _start(job, folder)
        stack.enter_context(stop.listening())
        folder.open_logs()
        start = folder.start
        if start:  # which may have been saved, but not validated
            _validate(job, folder, trainer, state, start, stop)

        updates = stack.enter_context(closing(feed.updates(trainer, job.sampler, start)))
        steps = take_steps(trainer, state, updates, start, stop, folder.profiling)
        stack.enter_context(closing(steps))
        shown = progress.track(steps, config.training.steps - start, "steps", _describe)
        for step, metrics, state_to_save in stack.enter_context(closing(shown)):
            folder.add_metrics(step, metrics)
            if state_to_save:
                state = state_to_save
                folder.save(step, state, trainer, wait=bool(stop.signal))
            if on_step:
                on_step(metrics)
            if state_to_save:
                stop.raise_if_asked(step)
                _validate(job, folder, trainer, state, step, stop)
        _export(job, folder, trainer, state)


def _start(job: TrainingJob, folder: WorkFolder) -> tuple[Trainer, State]:
    """Builds and compiles the step, and returns it with the first or the restored state."""
    config, start, method = job.config, folder.start, job.config.episodes.method
    t5_config, pretrained = job.origin.shape, None
    if start:
        t5_config = T5Config(**folder.checkpoints.record(start)["model"])
    else:
        if config.model.pretrained:
            pretrained = load_checkpoint(config.model.pretrained, mesh=job.mesh, cached=True)
            t5_config = pretrained.model.config
            folder.inputs[FINGERPRINT + PRETRAINED] = pretrained.fingerprint
        # Again, as each host's cache may hold another commit of a model.
        job.check_hosts_agree(folder.inputs)

    trainer = Trainer(
        config,
        t5_config,
        Layout.named(job.origin.layout, job.origin.tokenizer),
        job.mesh,
        runtime.resolve_dtype(config.training.dtype, training=True),
        hosts.from_first(runtime.training_bytes),
        cpu=jax.default_backend() == "cpu",
        attention=job.attention,
        recipe=job.recipe,
    )
    draw = partial(feed.draw, job.sampler, config.episodes.count)
    blanks = trainer.choose_shapes(draw) if start < config.training.steps else None
    _announce(trainer, start)
    if start:
        state = folder.checkpoints.state(start, trainer.step.abstract)
    else:
        if pretrained:
            params = params_of(pretrained.model) | trainer.replicated(
                own_params(pretrained, method)
            )
        else:
            params = trainer.random_params()
        state = trainer.step.start(job.recipe.init_params(trainer, params))
    if trainer.compiles_ahead and blanks is not None:
        programs = trainer.step.compile(blanks)
        deque(progress.track(programs, len(blanks) + 1, "programs compiled"), maxlen=0)
    return trainer, state


def _validate(
    job: TrainingJob,
    folder: WorkFolder,
    trainer: Trainer,
    state: State,
    step: int,
    stop: StopRequest,
) -> None:
    """Scores the saved `step`, if validation is due there."""
    if not (job.validator and job.config.validates_at(step)) or step in folder.scores:
        return

    def between_tasks() -> None:
        stop.poll()
        stop.raise_if_asked(step)

    folder.checkpoints.wait()
    params = trainer.skeleton.cast(state.trainable | state.frozen, trainer.dtype)
    checkpoint = _checkpoint(job, trainer, params, step, folder.path)
    folder.add_validation(step, job.validator(checkpoint, between_tasks))
    log.info("Step %s: validation score %.1f%%.", f"{step:,}", 100 * folder.scores[step])


def _export(job: TrainingJob, folder: WorkFolder, trainer: Trainer, last: State) -> None:
    """Exports the best validated step, or else the last."""
    folder.checkpoints.wait()
    step, params = folder.step_to_export(), last.trainable | last.frozen
    if step != job.config.training.steps:
        for array in jax.tree.leaves(last):  # to make room
            array.delete()
        params = folder.checkpoints.params(step, trainer.step.abstract)
    checkpoint = _checkpoint(job, trainer, params, step, folder.path)
    export_checkpoint(checkpoint, folder.path / EXPORT)
    about = {
        "step": step,
        "validation": folder.scores.get(step),
        "run": key_of(job.resume_identity),
    }
    system = checkpoint.record.system
    folder.write_summary(about | ({"system": system} if system else {}))
    log.info("Exported step %s to %s.", f"{step:,}", folder.path / EXPORT)


def _checkpoint(
    job: TrainingJob, trainer: Trainer, params: Params, step: int, workdir: Path
) -> Checkpoint:
    """Returns the parameters as a model that can be scored or exported."""
    t5_config, method = trainer.skeleton.config, job.config.episodes.method
    params, system = job.recipe.to_export(t5_config, params, job.recipe.system(trainer), step)
    fusion = None if method.shots == "ignored" else method.name
    record = Record(fusion=fusion, layout=job.origin.layout, system=system)
    checkpoint = as_checkpoint(str(workdir), t5_config, params, job.origin.tokenizer, record)
    return replace(checkpoint, attention=job.attention)


def _announce(trainer: Trainer, start: int) -> None:
    largest = max(trainer.batcher.shapes, key=lambda shape: shape.places)
    remat = trainer.remat_for(largest.places)
    batches = f"; micro-batches of up to {largest.rows} rows of {largest.length} tokens"
    batches += f", recomputing {remat.name.lower()}" if remat else ""
    log.info(
        "%s %s on %s, in %s%s.",
        f"Resuming from step {start:,} of" if start else "Training",
        trainer.recipe.name or trainer.run.episodes.fusion,
        " x ".join(f"{axis} {size}" for axis, size in trainer.mesh.shape.items()),
        trainer.dtype.name,
        "" if trainer.recipe.name else batches,  # a recipe may make its own
    )


def _describe(finished: FinishedStep) -> str:
    return (
        "step {step:,}: loss {loss:.3f}, rate {learning_rate:.1e}, gradient {grad_norm:.2f}, "
        "{tokens_per_second:,.0f} tokens/s, padding {padding:.0%}, wait {input_wait:.0%}, "
        "use {utilization:.0%}"
    ).format_map(finished.metrics)
