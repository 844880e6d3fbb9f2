import json
import shlex
import subprocess
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

from fidicl_jax.cli import launch
from fidicl_jax.cli.launch import check_settings
from fidicl_jax.launch import job, project, watcher
from fidicl_jax.launch.launches import Launch
from fidicl_jax.launch.pod import Pod, WorkerStatus
from tests.launch import standins
from tests.launch.conftest import ROOT

RUN = "tpu run a --project p --zone us-z1-a --accelerator v4-16 --spot --poll 0.01"
TRAIN = ("train", "--store", "gs://b/store", "--workdir=gs://b/run")


def started(world, times=1):
    world.until(lambda: len(world.calls(0)) == len(world.calls(1)) == times)


def test_a_preempted_pod_is_recreated_with_the_same_tree_and_deleted_at_the_end(world):
    foreign = world.folder / "pods/a"
    foreign.mkdir(parents=True)
    (foreign / "state").write_text("SUSPENDED")
    for name in ("my run.gin", "key.secret"):
        Path(name).write_text("first")
    world.write("plan", "wait")
    command = [*TRAIN, "--gin_file", "my run.gin", "--gin.A.b=['$(touch x)', \"`y` \\\n\"]"]
    world.launch(RUN, *command)
    Path("my run.gin").write_text("second")
    started(world)
    assert "is still running" in world.launch(RUN, *command, status=1)

    standins.wipe(world.pods()[1])
    started(world, 2)
    tree = Path(world.calls(1)[1]["cwd"])
    assert (tree / "my run.gin").read_text() == "first"
    assert not (tree / "key.secret").exists()
    assert world.calls(1)[1]["words"] == command
    assert world.calls(1)[1]["FIDICL_PLATFORM"] == "tpu"
    assert "--constraints constraints.txt .[tpu,gcs]\n" in world.read("installs")

    world.write("offline")  # which must not count as preemption
    world.until(lambda: "Asking again" in Launch("tpu", "a").text("log"))
    world.write("finish")
    (world.folder / "offline").unlink()
    assert world.ending("tpu") == "finished, with no pod"
    assert len(world.read("created").split()) == 2
    assert "process 1, turn 1" in world.launch("tpu logs a --worker 1")
    world.launch("tpu delete a")
    assert world.pods() == [foreign]


def test_retries_are_bounded(world):
    world.write("plan", "137,wait")
    world.launch(f"{RUN} --retries 1", *TRAIN)
    assert world.ending("tpu") == (
        "failed with status 1, with no pod. The workers were interrupted (137, running)"
    )
    assert (len(world.calls()), len(world.read("created").split())) == (2, 1)
    assert "No retry is left" in world.launch("tpu logs a")


def test_an_error_is_final_and_a_kept_pod_serves_again_until_it_is_deleted(world):
    world.write("plan", "wait,2 wait")
    world.launch(f"{RUN} --keep", *TRAIN)
    assert world.ending("tpu").startswith("failed with status 2; pod a-")
    assert len(world.calls(1)) == 1
    assert "delete a" in world.launch(f"{RUN} --zone other", *TRAIN, status=1)

    world.write("plan", "wait")
    before = len(world.calls(0))
    world.launch(f"{RUN} --keep", *TRAIN)
    world.until(lambda: (len(world.calls(0)), len(world.calls(1))) == (before + 1, 2))
    job.stop(Launch("tpu", "a").folder)  # as when the laptop shuts down
    assert world.ending("tpu").endswith("workers: running, running")
    assert world.launch("tpu stop a").endswith("workers: 143, 143\n")
    assert (world.folder / "saved-1").exists()
    assert len(world.read("created").split()) == len(world.pods()) == 1
    world.write("offline")
    assert "may still be billed" in world.launch("tpu delete a", status=1)
    (world.folder / "offline").unlink()
    world.launch("tpu delete a")
    assert world.pods() == []


def test_a_pod_that_cannot_be_seen_is_left_and_its_finish_is_seen(world):
    world.write("plan", "wait")
    world.write("silent-0")
    world.launch(f"{RUN} --retries 0", *TRAIN)
    world.until(lambda: "Cannot see the workers" in world.launch("tpu status a"))
    (world.folder / "silent-0").unlink()
    started(world)
    world.write("silent-1")
    world.until(lambda: "Cannot see worker 1" in world.launch("tpu status a"))
    assert "Connection timed out" in world.launch("tpu logs a")
    world.write("finish")
    (world.folder / "silent-1").unlink()
    assert world.ending("tpu") == "finished, with no pod"
    assert (len(world.read("created").split()), len(world.calls())) == (1, 1)
    assert "process 1, turn 0" in world.launch("tpu logs a --worker 1")


@pytest.fixture
def pod(world, monkeypatch):
    """An active one, with no watcher. Each test says what its workers answer."""
    monkeypatch.setattr(Launch, "detach", lambda *_: None)
    world.launch(RUN, *TRAIN)
    pod = mock.Mock(wraps=Pod.of(Launch("tpu", "a")), launch=Launch("tpu", "a"))
    pod.request = replace(Pod.of(pod.launch).request, poll=0)
    pod.state.return_value = "ACTIVE"
    pod.stop.return_value = pod.install.return_value = pod.start.return_value = None
    return pod


def test_no_length_of_silence_and_no_surprise_deletes_a_pod(world, pod):
    pod.poll.side_effect = [
        *[[WorkerStatus(None), WorkerStatus("0")]] * 2000,
        KeyError("a surprise"),
    ]
    with pytest.raises(KeyError):
        watcher.watch(pod)
    assert not pod.delete.called and len(world.pods()) == 1


@pytest.mark.parametrize(("keep", "pods"), [(False, 3), (True, 1)])
def test_a_silent_worker_does_not_hide_the_failure_of_another(world, pod, keep, pods):
    pod.request = replace(pod.request, keep=keep)
    pod.poll.side_effect = [[WorkerStatus(None), WorkerStatus("1")]] * 100
    assert watcher.watch(pod) == 1
    assert pod.start.call_count == 3
    assert (len(world.read("created").split()), len(world.pods())) == (pods, int(keep))


def test_a_pod_that_a_list_omits_is_not_gone(world, pod):
    world.write("unlisted")
    real = Pod.of(pod.launch)
    assert real.state() == "WAITING_FOR_RESOURCES"
    real.delete()
    assert (real.state(), world.pods()) == (None, [])


@pytest.mark.parametrize(("code", "requests"), [(3, 1), (8, 2)])
def test_a_failed_request_shows_its_reason_and_is_repeated_only_if_that_may_help(
    world, code, requests
):
    world.write("failure", json.dumps({"code": code, "message": "The reason."}))
    world.launch(RUN, *TRAIN)
    ending = world.ending("tpu")
    assert ending.endswith("failed: The reason" if code == 3 else "finished, with no pod")
    assert "failed: The reason." in world.launch("tpu logs a")
    assert (len(world.read("created").split()), world.pods()) == (requests, [])


@pytest.mark.parametrize("fault", ["install", "killed"])
def test_attempts_that_make_no_progress_are_few(world, fault):
    world.write("stuck")
    world.write("plan", "137")
    if fault == "install":
        world.tool("uv", "echo No solution found >&2; exit 1")
    world.launch(RUN, *TRAIN)
    assert ("No solution found" if fault == "install" else "(137, ") in world.ending("tpu")
    assert "3 attempts in a row made no progress" in world.launch("tpu logs a")
    assert world.pods() == []


@pytest.mark.parametrize(
    ("flags", "command", "message"),
    [
        ("--accelerator v5litepod-33", TRAIN, "did you mean v5litepod-32"),
        ("--accelerator h100-8", TRAIN, "not a Cloud TPU"),
        ("", ("trian",), "did you mean train"),
        ("", ("train", "--workdir", "gs://b/run"), "tasks build --publish"),
        ("", TRAIN[:3], "name a gs:// URL"),
        ("", (*TRAIN, "--store", "store"), "would not have the store"),
        ("", ("report", "gs://b/run"), "runs on one host"),
        ("", (*TRAIN, "--gin.Model.pretrained='run.secret'"), "would not have run.secret"),
        ("--keep", (*TRAIN, "--workdir", "here"), "would be deleted with the pod"),
        ("", (*TRAIN, "--gin_file=run.secret"), "would not have run.secret"),
        ("", (*TRAIN, "--gin_file", "../plan"), "would not have ../plan"),
        ("", (*TRAIN, "--model", "gs://absent/model"), "fidicl launch tpu check"),
        ("--gcloud=--no-such-flag", TRAIN, "unrecognized arguments"),
    ],
)
def test_bad_input_creates_nothing(world, flags, command, message):
    Path("run.secret").touch()
    assert message in world.launch(f"{RUN} {flags}", *command, status=1)
    assert (world.pods(), Launch("tpu", "a").running()) == ([], False)


def test_a_study_with_a_cycle_creates_nothing(world, monkeypatch):
    monkeypatch.setattr(launch, "check_settings", check_settings)
    cycle = ("--gin_file", "studies/smoke.gin", "--gin.rate/Run.start='best'")
    assert "were refused" in world.launch(RUN, "study", *TRAIN[1:], *cycle, status=1)
    assert world.pods() == []


def test_a_users_own_repository_gets_our_package_and_its_requirements(world, monkeypatch):
    own = world.folder / "own"
    (own / "launch").mkdir(parents=True)
    monkeypatch.chdir(own / "launch")
    assert "git init" in world.launch(RUN, *TRAIN, status=1)
    subprocess.run(["git", "init", "--quiet", own], check=True)
    (own / "requirements.txt").write_text("fidicl-jax\neinops\n")
    Path("job.py").write_text("mine")
    world.launch(f"{RUN} --keep", *TRAIN, "--module", "job.py")
    assert world.ending("tpu").startswith("finished")
    assert Path(world.calls(1)[0]["cwd"], "job.py").read_text() == "mine"
    assert "overrides.txt --requirements requirements.txt\n" in world.read("installs")

    tree = world.pods()[0] / "1/fidicl/tree"
    sent = ("gin/runs/smoke.gin", "tasks/__init__.py", "fidicl_jax/py.typed", "launch/install.sh")
    for name in (*sent, "constraints.txt", "pyproject.toml", "README.md", "LICENSE"):
        assert (tree / name).read_text() == (ROOT / name).read_text()


def test_the_dry_runs_commands_work_when_pasted(world):
    script = world.launch(f"{RUN} --dry-run", *TRAIN)
    assert "${FIDICL_COORDINATOR:-auto}" in script
    create = next(line for line in script.splitlines() if " create " in line)
    assert {"--spot", "--runtime-version=tpu-ubuntu2204-base"} < set(shlex.split(create))
    subprocess.run(["bash", "-c", create], check=True)
    assert len(world.pods()) == 1


def test_check_names_what_is_missing_with_its_remedy(world):
    check, me = "tpu check --project p --zone us-z1-a --bucket b", "user:me@example.com"
    answers = {"auth list": []}

    def missing():
        world.write("answers.json", json.dumps(answers))
        return [one.remedy for one in project.check("p", "us-z1-a", "b", None) if not one.present]

    assert missing() == ["gcloud auth login"]
    answers["auth list"] = [{"account": "me@example.com"}]
    assert missing() == ["gcloud projects create p"]
    answers |= {
        "projects describe p": {"projectNumber": "7"},
        "billing projects describe p": {"billingEnabled": True},
        "services list": [{"config": {"name": "compute.googleapis.com"}}],
        "projects get-iam-policy p": {"bindings": [{"role": "roles/tpu.admin", "members": [me]}]},
    }
    workers = "serviceAccount:7-compute@developer.gserviceaccount.com"
    assert missing() == [
        "gcloud services enable tpu.googleapis.com --project=p",
        f"gcloud projects add-iam-policy-binding p --member={me} "
        "--role=roles/iam.serviceAccountUser",
        f"gcloud projects add-iam-policy-binding p --member={me} --role=roles/compute.viewer",
        "gcloud storage buckets create gs://b --location=us-z1 --project=p",
        f"gcloud storage buckets add-iam-policy-binding gs://b --member={workers} "
        "--role=roles/storage.admin",
    ]
    assert "5 missing" in world.launch(check, status=1)

    answers["services list"].append({"config": {"name": "tpu.googleapis.com"}})
    answers["compute project-info describe"] = {"name": "p"}
    del answers["projects get-iam-policy p"]  # not all may read it
    answers["storage buckets describe gs://b"] = {"name": "b"}
    answers["storage buckets get-iam-policy gs://b"] = {
        "bindings": [{"role": "roles/storage.admin", "members": [workers]}]
    }
    world.write("answers.json", json.dumps(answers))
    assert "unknown  roles/tpu.admin" in world.launch(check)
