"""Trains from an `Experiment`."""

import gc
from collections.abc import Sequence

from fidicl_jax.api import systems
from fidicl_jax.api.training_run import TrainingRun
from fidicl_jax.config.experiment import Experiment, File, as_config
from fidicl_jax.data.store import Store
from fidicl_jax.errors import InputError, warn
from fidicl_jax.io.progress import shown
from fidicl_jax.model import runtime
from fidicl_jax.results.summary import listed
from fidicl_jax.training import loop
from fidicl_jax.training.job import TrainingJob
from fidicl_jax.training.origin import Origin
from fidicl_jax.training.summary import work_folder


def train(
    config: Experiment | File | Sequence[File],
    workdir: File | None = None,
    *,
    on_step: loop.OnStep | None = None,
    build: bool = True,
    progress: bool = False,
) -> TrainingRun:
    """Meta-trains a T5, or trains T0 or a cross-task system. The same call resumes a stopped run.

    Args:
        config: the result of `load_config`, or gin files.
        workdir: a folder or a gs:// URL for checkpoints, logs and the export. The default is
            `Training.workdir`.
        on_step: is called after each step with its metrics, a dict with `step`, `loss` and the
            other keys of metrics.jsonl. An exception from it ends the run.
        build: whether to bring the token store up to date first.
        progress: whether to show a progress bar.

    Returns:
        The finished run, whose `export` is the folder of its best checkpoint.

    Raises:
        InputError: the settings or the data are not usable, or the folder holds another run.
        Stopped: SIGTERM or Ctrl-C reached the main thread, and the run has been saved.
    """
    config = as_config(config)
    if workdir is not None:
        config = config.override({"Training.workdir": str(workdir)})
    run_config, folder = config.run_config(), work_folder(config.training.workdir)
    config.crosstask_sections()  # which checks the cross-task settings before any slow work
    runtime.check_not_forked()
    config.hardware.announce()
    with shown(progress), runtime.compile_cache(folder):
        origin = Origin.of(run_config)
        mesh = config.hardware.for_training(origin.shape)
        store = _open_store(config, origin, build=build)
        run_config, sampler, validator, recipe = systems.prepare(config, store, origin)
        job = TrainingJob(
            run_config, origin, sampler, validator, recipe, mesh, config.hardware.attention
        )
        loop.train(job, folder, on_step)
    gc.collect()  # cycles hold a copy of the weights on the devices, which an evaluation may need
    return TrainingRun(folder)


def _open_store(config: Experiment, origin: Origin, *, build: bool) -> Store:
    data, names, skip_absent = config.data, config.training_tasks(), config.training.skip_absent
    build = build and data.can_build()
    store = data.open_store(origin.tokenizer, names, build=build, skip_absent=skip_absent)
    if absent := listed([dataset for name in names for dataset in store.select(name).absent]):
        if not skip_absent:
            raise InputError(f"the store was built without {absent}; to go on, pass --skip-absent")
        warn(f"going on without {absent}")
    data.find_metrics(store, names)
    return store
