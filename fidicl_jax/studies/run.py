"""`run_study`: from a study's settings to its folder of models and results."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext

from fidicl_jax.config.experiment import Experiment, File, as_config
from fidicl_jax.errors import InputError
from fidicl_jax.io.lock import FolderLock
from fidicl_jax.io.paths import is_remote
from fidicl_jax.io.progress import shown
from fidicl_jax.results.loading import Results, load_results
from fidicl_jax.results.study_folder import FINISHED, StudyFolder
from fidicl_jax.results.summary import listed
from fidicl_jax.studies import processes
from fidicl_jax.studies.expansion import expand
from fidicl_jax.studies.schedule import Schedule
from fidicl_jax.training.summary import work_folder

log = logging.getLogger(__name__)


class UnfinishedRuns(InputError):
    """Some of a study's runs failed. The others' results are in its folder."""


def run_study(
    config: Experiment | File | Sequence[File],
    workdir: File,
    *,
    only: str | None = None,
    progress: bool = False,
    hosts: processes.Hosts = (None, None, None),
) -> Results | None:
    """Trains, selects and evaluates a study's runs, as `fidicl study` does.

    Calling it again resumes. Each training and evaluation has a new process, and independent runs
    share out the host's GPUs. Such a process reads the gin files again, and lacks the tasks,
    methods and learners that the caller registered, so name their file in `Data.modules`. Its
    messages go to the "fidicl_jax" logger at level INFO. A caller that has already used JAX on an
    accelerator holds that device, or most of its memory, and leaves too little for the runs.

    Args:
        config: an `Experiment` that sets `Study.runs`, or its gin files. Its files, bindings and
            overrides apply to every run. A run's own bindings win over all but the overrides.
        workdir: the study's folder, or a gs:// URL.
        only: does this one run, beside other processes that do the rest in the same folder.
        progress: whether to show a progress bar of the trainings and evaluations that have ended.
        hosts: for several hosts, which all make this call: the coordinator's address (or "auto"),
            the number of hosts, and this one's number. The first host writes the results.

    Returns:
        The results of every run in the folder, with a `run` column. With `only`, and on every host
        but the first, it returns None, since other processes are writing them.

    Raises:
        InputError: a run's settings were refused, and nothing was started. Or some runs failed,
            and every run that does not depend on them was finished.
        Stopped: a run's process was asked to stop, as at preemption.
    """
    config = as_config(config)
    runs = expand(config, only)
    path = work_folder(str(workdir or ""))
    if only and is_remote(path):
        raise InputError("--only needs a folder: runs share their records under a file lock")
    coordinator, _, process_id = hosts
    if coordinator and process_id is None:
        raise InputError("a study on several hosts needs --process-id, also with auto")
    if not coordinator:  # several hosts see their devices only once a worker has joined them
        log.info("Running on %s.", processes.check_in_worker(config, only))
    folder = StudyFolder(path if is_remote(path) else path.absolute())
    with nullcontext() if coordinator or only else FolderLock(folder.path).held(), shown(progress):
        schedule = Schedule(runs, config.study.baseline, folder, hosts, only)
        schedule.run(show_progress=progress)
    if left := [
        name for name in ([only] if only else runs) if runs[name].record.status != FINISHED
    ]:
        raise UnfinishedRuns(
            f"these runs did not finish: {listed(left)}; the same command tries again. "
            f"{schedule.failures[0]}"
        )
    return None if only or process_id else load_results(folder.path)
