"""Run any fidicl command on a TPU pod, a GPU host or Slurm, detached from this terminal."""

import argparse
import inspect
import json
import os
import re
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import Any

from fidicl_jax.cli import terminal
from fidicl_jax.cli.main import COMMANDS
from fidicl_jax.errors import InputError, unknown
from fidicl_jax.launch import gpu, launches, project, slurm, tpu
from fidicl_jax.launch.launches import Launch, Need
from fidicl_jax.launch.shell import Shell

_LAUNCHERS: dict[str, Any] = {"tpu": tpu, "gpu": gpu, "slurm": slurm}
_GPUS = "default: Hardware.devices, or all that are free"
_VERBS = {
    "check": "say what the project lacks, and how to mend it",
    "run": "start the command that follows --",
    "status": "say how one launch stands, or all",
    "logs": "print the log",
    "stop": "let the run save, and end it",
    "delete": "stop, and delete the pod even if it was to be kept",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = parser.add_subparsers(required=True, dest="kind", metavar="WHERE")
    pod = _actions(kinds, "tpu", "a Cloud TPU pod, through a queued resource")
    host = _actions(kinds, "gpu", "the free GPUs of this host")
    cluster = _actions(kinds, "slurm", "a Slurm cluster, from its login node")
    for action in (pod["check"], pod["run"]):
        action.add_argument("--project", required=True, metavar="ID")
        action.add_argument("--zone", required=True)
        action.add_argument("--service-account", metavar="EMAIL", help="the workers' identity")
    pod["check"].add_argument("--bucket", required=True, metavar="URL")
    pod["logs"].add_argument("--worker", type=_at_least(0), default=0, metavar="I")
    add = pod["run"].add_argument
    add("--accelerator", required=True, metavar="TYPE", help="such as v5litepod-32")
    add("--spot", action="store_true", help="cheaper, and may be preempted")
    add("--keep", action="store_true", help="do not delete the pod at the end")
    add("--poll", type=_at_least(0.01, float), default=30, metavar="SECONDS", help="default: 30")
    add("--gcloud", action="append", default=[], metavar="FLAG", help="as in --gcloud=--reserved")
    add("--retries", type=_at_least(0), default=20, metavar="N", help="most restarts (default: 20)")
    host["run"].add_argument("--gpus", type=_at_least(1), metavar="N", help=_GPUS)
    add = cluster["run"].add_argument
    add("--nodes", type=_at_least(1), default=1, metavar="N", help="default: 1")
    add("--gpus", type=_at_least(1), metavar="N", help="on each node")
    add("--array", action="store_true", help="give each of a study's runs a job, in one array")
    add("--sbatch", action="append", default=[], metavar="FLAG", help="as in --sbatch=--time=60")
    requeues = "the most requeues (default: 20, or 0 for 10 minutes or less)"
    add("--retries", type=_at_least(0), metavar="N", help=requeues)


def _actions(kinds: Any, kind: str, about: str) -> dict[str, argparse.ArgumentParser]:
    actions = kinds.add_parser(kind, help=about, description=about, allow_abbrev=False)
    group, parsers = actions.add_subparsers(required=True, dest="verb", metavar="ACTION"), {}
    for verb, text in _VERBS.items():
        if kind == "tpu" or verb not in ("check", "delete"):
            parsers[verb] = group.add_parser(verb, help=text, description=text, allow_abbrev=False)
            parsers[verb].set_defaults(delete=verb == "delete")
    for verb in parsers.keys() - {"check"}:
        count = "?" if verb == "status" else None
        parsers[verb].add_argument("name", nargs=count, metavar="NAME", help="the launch's name")
    parsers["run"].add_argument("command", nargs="+", metavar="COMMAND", help="as in: -- train ...")
    parsers["run"].add_argument("--dry-run", action="store_true", help="only print the commands")
    return parsers


def _at_least(least: float, kind: type = int) -> Callable[[str], float]:  # `options` imports JAX
    def number(text: str) -> float:
        if not least <= kind(text) < float("inf"):
            raise argparse.ArgumentTypeError(f"{text!r} is not {least} or more")
        return kind(text)

    return number


def run(args: argparse.Namespace) -> None:
    launcher = _LAUNCHERS[args.kind]
    if args.verb in ("check", "run"):
        return _check(args) if args.verb == "check" else _start(args)
    if args.name is not None:
        (launch := Launch(args.kind, args.name)).read()  # which refuses an unknown name
    if args.verb == "logs":
        return print(_call(launcher.log, args, launch), end="")
    if args.verb != "status":
        terminal.say(f"Stopping {launch.name}, which may take minutes.")
        _call(launcher.stop, args, launch)
    for listed in [launch] if args.name else launches.every(args.kind):
        print(f"{listed.name}: {launcher.status(listed)}")


def _call(function: Callable[..., Any], args: argparse.Namespace, *arguments: Any) -> Any:
    """Gives each keyword-only parameter the flag of its name."""
    names = inspect.getfullargspec(function).kwonlyargs
    return function(*arguments, **{name: getattr(args, name) for name in names})


def _check(args: argparse.Namespace) -> None:
    missing = 0
    for requirement in project.check(args.project, args.zone, args.bucket, args.service_account):
        print(requirement)
        missing += requirement.present is False
    if missing:
        raise InputError(f"{missing} missing; run the commands above, and check again")


def _start(args: argparse.Namespace) -> None:
    if args.command[0] not in COMMANDS:
        raise unknown("fidicl command", args.command[0], COMMANDS)
    launches.check_token_hidden(args.command)
    launch, needs = Launch(args.kind, args.name), check_settings(args.command)
    _call(_LAUNCHERS[args.kind].run, args, launch, Shell(args.dry_run), args.command, needs)
    if not args.dry_run:
        verb = "Launched" if args.kind == "gpu" else "Requested"
        terminal.say(f"{verb}. See: fidicl launch {args.kind} status|logs|stop {args.name}")
    if not args.dry_run and args.kind == "tpu":
        terminal.say("Only while this machine is awake is the pod set up, recreated or deleted.")


def check_settings(command: Sequence[str]) -> list[Need]:
    """Checks the command in a child, so that this process needs no JAX and touches no device."""
    done = subprocess.run(
        [sys.executable, "-m", "fidicl_jax.cli.preflight", *command],
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
        capture_output=True,
        errors="replace",
    )
    if done.returncode or not (answer := re.search(r"^needs: (.*)", done.stdout, re.MULTILINE)):
        why = (done.stderr.strip() or "it would not run").splitlines()[-1]
        raise InputError(f"the command's settings were refused, and nothing was created: {why}")
    return [Need(**need) for need in json.loads(answer[1])]
