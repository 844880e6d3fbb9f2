"""Run a study: trainings, selections and evaluations from one gin file. Run it again to resume."""

import argparse
from contextlib import nullcontext

from fidicl_jax.cli import options, report, terminal
from fidicl_jax.errors import InputError, unknown
from fidicl_jax.evaluation.study_folder import FINISHED, StudyFolder
from fidicl_jax.evaluation.summary import listed
from fidicl_jax.io import lock
from fidicl_jax.io.paths import is_remote
from fidicl_jax.studies import processes
from fidicl_jax.studies.expansion import Job, expand
from fidicl_jax.studies.schedule import Schedule
from fidicl_jax.training import summary

_PASSED_ON = (
    *("data_dir", "store", "max_rows", "workers", "dtype"),
    *("fsdp", "tensor", "attention", "devices", "coordinator", "processes", "process_id"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--workdir", metavar="DIR", help="a folder or a gs:// URL for the study")
    add("--dry-run", action="store_true", help="check and list the runs, and start none")
    add("--only", metavar="RUN", help="do this one run, beside others that are started alike")
    add("--dtype", help="for every run: auto (default), float32 or bfloat16")
    options.add_devices(parser)
    options.add_data(parser)


def run(args: argparse.Namespace) -> None:
    jobs, baseline = expand(args)
    if args.only is not None and args.only not in jobs:
        raise unknown("run", args.only, jobs)
    if args.dry_run:
        for name, job in jobs.items():
            print(terminal.plain(f"{name}: {_describe(job)}"))
        return
    path = summary.work_folder(args.workdir)
    if args.only and is_remote(path):
        raise InputError("--only needs a folder: runs share their records under a file lock")
    folder = StudyFolder(path if is_remote(path) else path.absolute())
    flags = [
        f"--{name.replace('_', '-')}={getattr(args, name)}"
        for name in _PASSED_ON
        if getattr(args, name) is not None
    ]
    flags += [f"--module={name}" for name in args.modules or ()]
    flags += [f"--revision={name}={one}" for name, one in (args.revisions or {}).items()]
    flags += ["--skip-absent"] * bool(args.skip_absent)
    # On several hosts each runs the study, and their commands join up, one run at a time.
    if args.coordinator and args.process_id is None:
        raise InputError("a study on several hosts needs --process-id, also with auto")
    alone, first = args.coordinator is None, not args.process_id
    own = {args.only: jobs[args.only]} if args.only else jobs
    if alone:  # several hosts see their devices only once a command has joined them
        wanted = {one.wanted for job in own.values() for one in job.hardware.values()}
        terminal.say(f"Running on {processes.devices(*sorted(filter(None, wanted)))}.")
    children = processes.Processes(processes.visible_gpus() if alone else [])
    with lock.FolderLock(folder.path).held() if alone and not args.only else nullcontext():
        Schedule(jobs, baseline, folder, flags, children, first, alone, args.only)()
    if first and not args.only:
        report.print_summary([folder.path])
        terminal.say(f"Wrote {path / 'results.csv'}. For charts: fidicl report {path}")
    if left := [name for name, job in own.items() if job.record.status != FINISHED]:
        raise InputError(f"these runs did not finish: {listed(left)}; the same command tries again")


def _describe(job: Job) -> str:
    record, steps = job.record, []
    if record.candidates:
        steps.append(f"select among {', '.join(record.candidates)}")
    steps += [f"{command} {files[0]}" for command, files in job.files.items()]
    source = record.start or job.model
    return ", then ".join(steps) + (f", from {source}" if source else "")
