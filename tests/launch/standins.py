"""Stand-ins for the launchers' tools: standins.py TOOL ARGUMENTS...

They take only documented flags, keep their state in the folder $WORLD, and start real processes.
"""

import argparse
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

WORKERS = 2


def world():
    return Path(os.environ["WORLD"])


def put(path, text):
    temporary = path.with_name(f".{os.getpid()}")
    temporary.write_text(text)
    temporary.replace(path)


def parse(words, flags, switches="", rest="*"):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for flag in flags.split():
        parser.add_argument(f"--{flag}")
    for flag in switches.split():
        parser.add_argument(f"--{flag}", action="store_true")
    parser.add_argument("rest", nargs=rest)
    return parser.parse_args(words)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def fidicl(*words):
    """Ends as its turn in the file `plan` says: with a status, or not until it is told to."""
    number = os.environ.get("FIDICL_PROCESS_ID", "0")
    plan, calls = (world() / "plan").read_text().split(), world() / f"calls-{number}"
    turn = len(calls.read_text().splitlines()) if calls.exists() else 0
    endings = plan[min(turn, len(plan) - 1)].split(",")
    ending = endings[int(number) % len(endings)]

    def save(*_):
        (world() / f"saved-{number}").touch()
        os._exit(143)

    signal.signal(signal.SIGTERM, save)
    print(f"process {number}, turn {turn}", flush=True)
    shown = {key: value for key, value in os.environ.items() if key.startswith(("FIDICL", "CUDA"))}
    with calls.open("a") as file:
        file.write(json.dumps({"words": words, "cwd": str(Path.cwd()), **shown}) + "\n")
    deadline = time.monotonic() + 60
    while ending == "wait" and not (world() / "finish").exists() and time.monotonic() < deadline:
        time.sleep(0.02)
    sys.exit(0 if ending == "wait" else int(ending))


def gcloud(*words):
    if (world() / "offline").exists():
        sys.exit("ERROR: (gcloud) network is unreachable")
    if words[:2] != ("compute", "tpus"):
        asked = " ".join(word for word in words if not word.startswith("-"))
        answers = json.loads((world() / "answers.json").read_text())
        return print(json.dumps(answers[asked])) if asked in answers else sys.exit("ERROR: 404")
    verb, pods = words[3], world() / "pods"
    flags, switches = {
        "list": ("format", ""),
        "create": ("node-id accelerator-type runtime-version service-account", "spot reserved"),
        "delete": ("", "force"),
        "scp": ("worker", ""),
        "ssh": ("worker command output-directory", ""),
    }[verb]
    args = parse(words[4:], f"project zone {flags}", f"quiet {switches}")
    if verb == "list":
        listed = []
        for path in pods.glob("*/state"):
            state = path.read_text()
            listed.append(
                {"name": f"queuedResources/{path.parent.name}", "state": {"state": state}}
            )
            if state == "WAITING_FOR_RESOURCES":
                put(path, "ACTIVE")
        return print(json.dumps(listed))
    pod = pods / args.rest[-1].partition(":")[0]
    homes = [pod / str(worker) for worker in range(WORKERS)]
    if verb == "create":
        for home in homes:
            home.mkdir(parents=True)
        put(pod / "port", str(free_port()))
        with (world() / "created").open("a") as created:
            created.write(f"{pod.name}\n")
        return put(pod / "state", "WAITING_FOR_RESOURCES")
    if verb == "delete":
        wipe(pod)
        return shutil.rmtree(pod)
    if (pod / "state").read_text() != "ACTIVE":
        sys.exit("ERROR: (gcloud) no such TPU")
    if verb == "scp":
        return shutil.copy(args.rest[0], homes[int(args.worker)])
    sessions = []
    for worker in range(WORKERS) if args.worker == "all" else [int(args.worker)]:
        home = homes[worker]
        env = json.loads((world() / "image.json").read_text()) | {
            "HOME": str(home),
            # What Cloud TPU's metadata server would tell JAX.
            "FIDICL_COORDINATOR": f"127.0.0.1:{(pod / 'port').read_text()}",
        }
        log = Path(args.output_directory or pod, f"{worker}.log")
        with log.open("w") as out:
            shell = ["bash", "-c", args.command]
            sessions.append(subprocess.Popen(shell, cwd=home, env=env, stdout=out))
    sys.exit(max(session.wait() for session in sessions))


def wipe(pod):
    """Kills the workers without notice, and empties their disks."""
    put(pod / "state", "SUSPENDED")
    for job in pod.glob("*/fidicl/job"):
        if not (job / "exit").exists():
            with suppress(ProcessLookupError, FileNotFoundError, ValueError):
                os.killpg(int((job / "pid").read_text()), signal.SIGKILL)
    for worker in range(WORKERS):
        shutil.rmtree(pod / str(worker), ignore_errors=True)


def sbatch(*words):
    flags = "signal job-name nodes ntasks-per-node gres open-mode output time partition"
    args = parse(words, flags, "requeue", argparse.REMAINDER)
    job = world() / "jobs" / str((free_port() - 20000) % 10000)  # it decides the port
    job.mkdir(parents=True)
    put(job / "name", args.job_name)
    put(job / "state", "PENDING")
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    daemon = [sys.executable, "-IS", __file__, "slurmd", job.name, json.dumps(vars(args))]
    subprocess.Popen(daemon, start_new_session=True, **quiet)


def slurmd(number, flags):
    job, args, restarts = world() / "jobs" / number, json.loads(flags), 0
    while (job / "state").read_text() == "PENDING":
        if (world() / "busy").exists():
            time.sleep(0.02)
            continue
        put(job / "state", "RUNNING")
        env = os.environ | {
            "SLURM_JOB_ID": number,
            "SLURM_JOB_NUM_NODES": args["nodes"],
            "SLURM_JOB_NODELIST": "nodes",
            "SLURM_RESTART_COUNT": str(restarts),
        }
        with Path(args["output"].replace("%%", "%")).open("a") as log:
            subprocess.call(["bash", *args["rest"]], env=env, stdout=log, stderr=log)
        restarts += 1
    shutil.rmtree(job)


def srun(*words):
    args = parse(words, "kill-on-bad-exit export cpus-per-task", rest=argparse.REMAINDER)
    pids = world() / "jobs" / os.environ["SLURM_JOB_ID"] / "tasks"
    tasks = [
        subprocess.Popen(args.rest, env=os.environ | {"SLURM_PROCID": str(node)})
        for node in range(int(os.environ["SLURM_JOB_NUM_NODES"]))
    ]
    put(pids, " ".join(str(task.pid) for task in tasks))
    codes = [task.wait() for task in tasks]
    pids.unlink()
    sys.exit(max(128 - code if code < 0 else code for code in codes))


def squeue(*words):
    args = parse(words, "name jobs format", "noheader me")
    for job in world().glob("jobs/*"):
        with suppress(FileNotFoundError):
            if job.name == args.jobs or (job / "name").read_text() == args.name:
                print(
                    args.format.replace("%i", job.name).replace("%T", (job / "state").read_text())
                )


def scontrol(verb, *words):
    if verb == "requeue":
        put(world() / "jobs" / words[0] / "state", "PENDING")
    else:
        print("127.0.0.1\n127.0.0.1")


def scancel(*words):
    args = parse(words, "signal")
    job = world() / "jobs" / args.rest[0]
    if not args.signal:
        put(job / "state", "COMPLETING")
    with suppress(FileNotFoundError, ProcessLookupError):
        for pid in (job / "tasks").read_text().split():
            os.kill(int(pid), signal.SIGTERM)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
