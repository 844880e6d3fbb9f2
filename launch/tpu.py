"""A TPU pod: checks the command, asks for the pod, and leaves the rest to the watcher."""

import re
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import pairwise

from fidicl_jax.errors import InputError, warn
from fidicl_jax.launch import job
from fidicl_jax.launch.launches import MULTI_HOST, NO_STORE, Launch, Need, check_needs, check_spans
from fidicl_jax.launch.pod import ACTIVE, ARCHIVE, ENDED, Pod, PodRequest
from fidicl_jax.launch.shell import Shell, ToolError
from fidicl_jax.launch.tree import Tree
from fidicl_jax.launch.watcher import TROUBLE
from fidicl_jax.training import accelerators

_OUTPUTS = (
    *("--workdir", "--output", "--publish", "--save-classifier"),
    *("--gin.Training.workdir", "--gin.Evaluation.output"),
)
_STORES = ("--store", "--gin.Data.store")


def run(
    launch: Launch,
    tools: Shell,
    command: Sequence[str],
    needs: Sequence[Need],
    *,
    project: str,
    zone: str,
    accelerator: str,
    spot: bool,
    service_account: str | None,
    gcloud: Sequence[str],
    retries: int,
    keep: bool,
    poll: float,
) -> None:
    """Requests a pod, or reuses a kept one, and starts a watcher that runs `fidicl COMMAND` there.

    Everything that can be checked is checked first, since a pod is billed from its creation.
    """
    tpu = accelerators.find(accelerator)
    if tpu.platform != "tpu" or not tpu.runtime:
        raise InputError(f"{tpu.name} is not a Cloud TPU; for GPUs, use fidicl launch gpu or slurm")
    tools.require("gcloud")
    if launch.running():
        raise launch.in_use()
    # Flags and their values alike, however they were joined.
    words = [
        part.strip("'\"")
        for word in command
        for part in (word.split("=", 1) if word[:2] == "--" else [word])
    ]
    check_spans(command, tpu.hosts)
    check_needs(needs, "tpu", tpu.hosts, tpu.devices, f"--accelerator {tpu.name}")
    if all(need.store for need in needs if need.reads_store):  # a gin file may have named it
        words += [word for need in needs if need.store for word in ("--store", need.store)]
    tasks = _needs_tasks_extra(words, tpu.hosts) or any(need.imports_tasks for need in needs)
    _check_outputs(words)
    tree = Tree.here()
    tree.check_holds(words)
    flags = ["--spot"] if spot else []
    flags += [f"--service-account={service_account}"] if service_account else []
    request = PodRequest(
        project=project,
        zone=zone,
        accelerator=tpu.name,
        runtime=tpu.runtime,
        hosts=tpu.hosts,
        create_flags=[*flags, *gcloud],
        extras="tpu,gcs,tasks" if tasks else "tpu,gcs",
        directory=str(tree.directory),
        command=command,
        retries=retries,
        keep=keep,
        poll=poll,
    )
    pod = Pod(launch, request, tools)
    try:
        pod.state()
        for bucket in sorted(set(re.findall(r"gs://[\w.-]+", " ".join(command)))):
            tools.run(["gcloud", "storage", "ls", bucket, f"--project={project}"])
    except ToolError as error:
        raise InputError(f"{error}. To see what is missing, run: fidicl launch tpu check") from None
    if tools.dry:
        return _print_commands(pod, tree)
    kept = _reusable_pod(launch, request)
    launch.folder.mkdir(parents=True, exist_ok=True)
    (launch.folder / TROUBLE).unlink(missing_ok=True)
    tree.pack(launch.folder / ARCHIVE)  # once, so that a recreated pod runs the same code
    if kept:
        launch.write(asdict(replace(request, pod=kept)))
    else:
        _create(pod)
    launch.detach(tools, [sys.executable, "-m", "fidicl_jax.launch.watcher", launch.name])


def status(launch: Launch) -> str:
    trouble = launch.text(TROUBLE)
    return _status(launch) + (f". {trouble}" if trouble else "")


def _status(launch: Launch) -> str:
    pod = Pod.of(launch)
    if not (state := pod.state()):
        return f"{launch.status()}, with no pod"
    about = f"pod {pod.request.pod} is {state.lower()}"
    if launch.running():
        return f"running; {about}"
    answers = pod.poll() if state == ACTIVE else []
    workers = ", ".join(answer.status or "no answer" for answer in answers) or "none"
    ending = "not watched" if job.status(launch.folder) in (job.LOST, "143") else launch.status()
    return f"{ending}; {about}, and stays until it is deleted; workers: {workers}"


def log(launch: Launch, *, worker: int) -> str:
    """Returns the watcher's log, and then the end of one worker's."""
    pod = Pod.of(launch)
    if worker >= pod.request.hosts:
        raise InputError(f"the workers of {launch.name} are 0 to {pod.request.hosts - 1}")
    text = launch.text(f"worker-{worker}.log")
    return launch.text("log") + (f"\nWorker {worker}:\n{text}" if text else "")


def stop(launch: Launch, *, delete: bool) -> None:
    """Lets the workers save, and deletes the pod. A kept pod goes only with `delete`."""
    job.stop(launch.folder)
    (launch.folder / TROUBLE).unlink(missing_ok=True)
    pod = Pod.of(launch)  # only now, as the watcher may just have replaced it
    try:
        if pod.state() == ACTIVE:
            _save(pod)
        if delete or not pod.request.keep:
            pod.delete()
    except ToolError as error:
        raise InputError(f"{error}. The pod may still be billed, so run this again") from None


def _create(pod: Pod) -> None:
    try:
        pod.create()
    except (ToolError, KeyboardInterrupt) as error:
        raise InputError(
            f"{str(error) or 'interrupted'}. In case the request went through, run: "
            f"fidicl launch tpu delete {pod.launch.name}"
        ) from None


def _save(pod: Pod) -> None:
    try:
        pod.stop()
        pod.poll()
    except ToolError as error:  # which must not keep a broken pod from being deleted
        warn(f"the workers may not have saved: {error}")


def _needs_tasks_extra(words: Sequence[str], hosts: int) -> bool:
    """Returns whether the workers must build a store, and refuses where they cannot."""
    if words[0] not in MULTI_HOST or set(_STORES) & set(words):
        return words[0] == "tasks"
    if hosts > 1:
        raise InputError(
            f"{NO_STORE} --publish gs://BUCKET/store, and add --store gs://BUCKET/store to the "
            "command"
        )
    warn(
        "with no --store, each new pod builds one on its 100 GB disk while the TPU is billed idle; "
        "see: fidicl tasks build --publish"
    )
    return True


def _check_outputs(words: Sequence[str]) -> None:
    """Refuses outputs and stores on a worker's disk, which each new install wipes."""
    if words[0] in MULTI_HOST and not set(_OUTPUTS) & set(words):
        raise InputError(f"name a gs:// URL for the output of {words[0]} on the command line")
    for flag, value in pairwise(words):
        if flag in _OUTPUTS and "://" not in value:
            raise InputError(f"{flag} {value} would be deleted with the pod; give a gs:// URL")
        if flag in _STORES and "://" not in value and words[0] in MULTI_HOST:
            raise InputError(f"the workers would not have the store {value}; give its gs:// URL")


def _reusable_pod(launch: Launch, request: PodRequest) -> str | None:
    """Returns the pod that an earlier launch of this name left, if it is still of use."""
    if not launch.exists():
        return None
    earlier = Pod.of(launch)
    if earlier.state() in ENDED:
        earlier.delete()
        return None
    for field in ("project", "zone", "accelerator", "create_flags"):
        if (value := getattr(earlier.request, field)) != getattr(request, field):
            raise InputError(
                f"{launch.name} still has a pod, with {field.replace('_', ' ')} {value}; choose "
                f"another name, or first run: fidicl launch tpu delete {launch.name}"
            )
    return earlier.request.pod


def _print_commands(pod: Pod, tree: Tree) -> None:
    """Goes through the life of a pod whose shell only prints, for a dry run."""
    pod.create()
    print(f"# Once the pod is active, it gets the working tree's {len(tree.files)} files:")
    pod.stop()
    pod.install()
    pod.start()
    print(f"# Every {pod.request.poll:g} seconds:")
    pod.state()
    pod.poll()
    print("# After preemption:" if pod.request.keep else "# After preemption, and at the end:")
    pod.delete()
