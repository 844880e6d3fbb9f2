import csv
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest

import fidicl_jax as fi
from fidicl_jax.cli import study
from fidicl_jax.cli.main import main
from fidicl_jax.config import gin_files
from fidicl_jax.data import paper
from fidicl_jax.fusion.methods import METHODS, OTHER_NAMES
from fidicl_jax.results.study_folder import StudyFolder
from fidicl_jax.studies import processes
from fidicl_jax.studies.expansion import expand

STUDY = """
Study.runs = ["again", "other"]
Run.train = "runs/smoke.gin"
Run.evaluate = "runs/evaluate.gin"
Training.steps = 7
first/Run.evaluate = None
sweep/Run.start = "first"
sweep/Run.evaluate = None
sweep/Run.grid = {"Training.seed": [1, 3, 2]}
best/Run.best_of = ["sweep"]
best/Run.train = None
again/Run.start = "best"
other/Run.model = "some/model"
"""
# Stands in for both commands. The seed is the validation score.
STAND_IN = """
import json, os, pathlib, pickle, sys, time
began, log, request = time.time(), sys.argv[1], pickle.load(sys.stdin.buffer)
if (command := request["command"]) == "check":
    sys.exit(print("a stand-in"))
flags = dict(pair for pair in request["bindings"] if isinstance(pair, tuple)) | request["overrides"]
folder = pathlib.Path(flags["Training.workdir" if command == "train" else "Evaluation.output"])
name = folder.name if command == "train" else folder.parent.name
time.sleep(float(os.environ.get("PAUSE", 0)))
with open(log, "a") as file:
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
    print(json.dumps([f"{command} {name}", flags, gpus, began, time.time()]), file=file)
if os.environ.get("FAIL") == f"{command} {name}":
    print("error: the cause", file=sys.stderr)
    sys.exit(int(os.environ.get("STATUS", 1)))
(folder / "export").mkdir(parents=True, exist_ok=True)
exported = {"validation": int(flags.get("Training.seed", 0))}
for file in ("training.json", "run.json"):
    (folder / file).write_text(json.dumps({"format_version": 1, "exported": exported}))
if command == "evaluate":
    (folder / "results.csv").write_text('model,task\\nm,"a,\\nb"\\n')
"""


def jobs_of(name):
    return expand(fi.load_config(name))


@pytest.fixture
def run(tmp_path, monkeypatch):
    log = tmp_path / "log"
    monkeypatch.setattr(processes, "PROGRAM", [sys.executable, "-S", "-c", STAND_IN, str(log)])
    monkeypatch.setattr(study.report, "print_summary", lambda _: None)
    monkeypatch.setattr("fidicl_jax.studies.run.load_results", lambda path: path)  # a stand-in's
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (tmp_path / "study.gin").write_text(STUDY)

    def run(*more):
        log.write_text("")
        flags = ["--gin_file", str(tmp_path / "study.gin"), "--workdir", str(tmp_path / "work")]
        status = main(["study", *flags, *more])
        return status, {name: rest for name, *rest in map(json.loads, log.read_text().splitlines())}

    return run


def statuses(tmp_path):
    return {one.name: one.status for one in StudyFolder(tmp_path / "work").read()[0]}


def test_models_pass_along_and_finished_runs_are_skipped(run, tmp_path):
    run = partial(run, "--data-dir", "mirror")
    status, calls = run()
    assert (status, len(calls)) == (0, 9)
    work = tmp_path / "work"
    for call, name, source in [
        ("train sweep-2", "Model.pretrained", work / "first/export"),
        ("evaluate best", "Evaluation.model", work / "sweep-3/export"),
        ("train again", "Model.pretrained", work / "sweep-3/export"),
        ("evaluate again", "Evaluation.model", work / "again/export"),
        ("train other", "Model.pretrained", "some/model"),
    ]:
        assert (calls[call][0][name], calls[call][0]["Data.data_dir"]) == (str(source), "mirror")
    with (work / "results.csv").open(newline="") as file:
        rows = [(row["run"], row["task"]) for row in csv.DictReader(file)]
    assert rows == [(name, "a,\nb") for name in ("best", "again", "other")]

    assert run("--gin.Training.save_every=2") == (0, {})
    assert set(run("--gin.Protocol.seeds=[0]", "--gin.Study.runs=['best']")[1]) == {"evaluate best"}
    assert set(statuses(tmp_path).values()) == {"finished"} and len(statuses(tmp_path)) == 7


def test_changed_data_or_a_changed_parent_is_not_skipped(run, tmp_path, capsys):
    assert run("--gin.Study.runs=['sweep']")[0] == 0
    assert len(run("--gin.Study.runs=['sweep']", "--max-rows", "9")[1]) == 4
    reseeded = ["--max-rows", "9", "--gin.first/Run.bindings={'Training.seed':5}"]
    assert list(run("--gin.Study.runs=['first']", *reseeded)[1]) == ["train first"]
    assert run("--gin.Study.runs=['sweep']", *reseeded) == (1, {})
    assert "sweep-1 failed: the model that it began from has changed" in capsys.readouterr().err
    for folder in tmp_path.glob("work/sweep-*"):
        shutil.rmtree(folder)
    status, calls = run("--gin.Study.runs=['sweep']", *reseeded)
    assert (status, len(calls)) == (0, 3)


@pytest.mark.parametrize(
    ("file", "binding"),
    [
        ("crossfit", "CrossFit.inner_rate=0.5"),
        ("crossfit", "Partition.seed=5"),
        ("crossfit", "Downstream.beams=3"),
        ("crossfit", "Experts.count=3"),
        ("moe", "Experts.noise=0.5"),
        ("heads", "Heads.rate=0.5"),
    ],
)
def test_a_changed_system_is_not_skipped(run, file, binding):
    run = partial(
        run, "--gin.Study.runs=['first']", f"--gin.first/Run.train='runs/{file}_smoke.gin'"
    )
    calls = [len(run(*more)[1]) for more in ([], [], [f"--gin.{binding}"], [])]
    assert calls == [1, 0, 1, 1]


@pytest.mark.parametrize("file", ["idea.py", "rows.csv", "model/weights", "mirror/set/rows"])
def test_a_changed_file_is_not_skipped(run, tmp_path, monkeypatch, file):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FIDICL_DATA_DIR", "mirror")
    for name in ("idea.py", "rows.csv", "model/weights", "mirror/set/rows"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("1")
    bindings = ["Study.runs=['other']", "other/Run.model='model'", "Data.own_tasks=[@Task()]"]
    bindings += ["Task.name='rows'", "Task.train='rows.csv'"]
    run = partial(run, "--module", "idea.py", *(f"--gin.{one}" for one in bindings))
    assert [len(run()[1]) for _ in range(2)] == [2, 0]
    (tmp_path / file).write_text("22")
    assert [len(run()[1]) for _ in range(2)] == [2, 0]


def test_a_study_with_no_mark_of_its_files_stays_finished_and_gains_one(run, tmp_path):
    (tmp_path / "mirror").mkdir()
    run = partial(run, "--gin.Study.runs=['first']", "--data-dir", str(tmp_path / "mirror"))
    assert run()[0] == 0
    folder = StudyFolder(tmp_path / "work")
    runs, baseline = folder.read()
    del runs[0].done["train"]["the files"]
    folder.write(runs, baseline)
    assert run() == (0, {})
    (tmp_path / "mirror/rows").touch()
    assert list(run()[1]) == ["train first"]


def test_a_study_that_leaves_out_its_baseline_has_a_report(run, tmp_path):
    assert run("--gin.Study.runs=['first']", "--gin.Study.baseline='other'")[0] == 0
    (tmp_path / "work/first/training.json").unlink()  # the stand-in's
    assert main(["report", str(tmp_path / "work")]) == 0


def test_a_failure_stops_only_what_depends_on_it(run, tmp_path, monkeypatch):
    monkeypatch.setenv("FAIL", "train sweep-1")
    assert run()[0] == 1
    unfinished = {
        name: status for name, status in statuses(tmp_path).items() if status != "finished"
    }
    assert unfinished == {"sweep-1": "failed", "best": "blocked", "again": "blocked"}
    monkeypatch.setenv("FAIL", "evaluate best")  # which leaves its model whole
    status, calls = run()
    assert (status, list(calls)) == (
        1,
        ["train sweep-1", "evaluate best", "train again", "evaluate again"],
    )


def test_runs_that_are_started_apart_make_one_study(run, tmp_path, capsys):
    assert run("--only", "sweep-1") == (1, {})
    assert capsys.readouterr().err.startswith("Running on a stand-in")
    assert statuses(tmp_path)["sweep-1"] == "blocked" and statuses(tmp_path)["first"] == "pending"
    for name in ("other", "first", "sweep-2", "sweep-1", "sweep-3", "best", "again"):
        status, calls = run("--only", name)
        assert (status, {call.split()[1] for call in calls}) == (0, {name})
    assert calls["train again"][0]["Model.pretrained"].endswith("sweep-3/export")
    assert set(statuses(tmp_path).values()) == {"finished"}
    with (tmp_path / "work/results.csv").open(newline="") as file:
        assert [row["run"] for row in csv.DictReader(file)] == ["best", "again", "other"]
    assert run() == (0, {})


def test_a_preempted_command_stops_the_study(run, tmp_path, monkeypatch):
    monkeypatch.setenv("FAIL", "train first")
    monkeypatch.setenv("STATUS", "143")
    with pytest.raises(SystemExit, match="143"):
        run()
    assert set(statuses(tmp_path).values()) == {"pending"}


@pytest.mark.parametrize("status", [1, 137])
def test_on_several_hosts_the_first_failure_ends_the_study(run, tmp_path, monkeypatch, status):
    monkeypatch.setenv("FAIL", "train first")
    monkeypatch.setenv("STATUS", str(status))
    with pytest.raises(SystemExit, match=f"^{status}$"):
        sys.exit(run("--coordinator=127.0.0.1:1", "--processes=2", "--process-id=0")[0])
    assert (statuses(tmp_path)["first"], statuses(tmp_path)["other"]) == ("failed", "pending")


def test_the_library_call_is_silent_and_names_a_failures_cause(run, tmp_path, monkeypatch, capfd):
    config = fi.load_config(tmp_path / "study.gin", {"Study.runs": ["other"]})
    monkeypatch.setenv("FAIL", "evaluate other")
    with pytest.raises(fi.InputError, match="other failed: error: the cause"):
        fi.run_study(config, tmp_path / "work")
    monkeypatch.delenv("FAIL")
    results = ThreadPoolExecutor().submit(fi.run_study, config, tmp_path / "work").result()
    assert (results, statuses(tmp_path)) == (tmp_path / "work", {"other": "finished"})
    assert capfd.readouterr() == ("", "")


def test_a_runs_bindings_win_over_the_studys_and_lose_to_overrides():
    bindings = {"Optimizer.learning_rate": 0.5, "Training.steps": 3, "Protocol.limit": 9}
    bindings["rate/Run.bindings"] = {"Training.seed": 1}
    config = fi.load_config("studies/smoke.gin", bindings).override({"Training.seed": 2})
    train, evaluate = expand(config)["rate-0.01"].configs.values()
    assert (train.optimizer.learning_rate, train.training.steps) == (0.01, 3)
    assert (train.training.seed, evaluate.protocol.limit, evaluate.protocol.shots) == (2, 9, [4])


def test_a_method_that_only_this_process_knows_is_refused_at_once(tmp_path, monkeypatch):
    monkeypatch.setitem(METHODS, "mine", replace(METHODS["fid"], name="mine"))
    config = fi.load_config("studies/smoke.gin", {"Evaluation.fusion": ["mine"]})
    with pytest.raises(fi.InputError, match=r"name it in Data\.modules .*'mine'"):
        fi.run_study(config, tmp_path / "work")
    assert not (tmp_path / "work").exists()


def test_independent_runs_get_gpus_of_their_own(run, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7,8")
    monkeypatch.setenv("PAUSE", "0.3")
    calls = list(run("--gin.Study.runs=['sweep']", "--gin.Hardware.devices=2")[1].values())
    assert {gpus for _, gpus, *_ in calls} == {"4,5", "6,7"}
    for _, gpus, began, ended in calls:
        assert sum(one[1] == gpus and one[2] < ended and began < one[3] for one in calls) == 1


@pytest.mark.parametrize(
    ("binding", "message"),
    [
        ("first/Run.start='again'", "cycle: "),
        ("again/Run.start='bets'", "unknown run 'bets'; did you mean best"),
        ("Study.runs=['othr']", "unknown run 'othr'"),
        ("Study.baseline='sweep-4'", "unknown baseline run"),
        ("again/Run.start='sweep'", "run again: sweep is a grid"),
        ("again/Run.model='m'", "only one of"),
        ("Validation.tasks=[]", "sweep-1 has no validation score"),
        ("other/Run.bindings={'Training.stepz':1}", "run other: unknown gin name"),
        ("Evaluation.layout='nope'", "unknown layout"),
        ("other/Run.train='runs/smok.gin'", "did you mean runs/smoke.gin"),
        ("sweep/Run.grid={'Training.seed':[]}", "a grid has from 1"),
        ("sweep/Run.grid={'Model.pretrained':['a/b','a b']}", "both named sweep-a_b"),
    ],
)
def test_a_bad_study_creates_nothing(run, tmp_path, capsys, binding, message):
    assert run(f"--gin.{binding}") == (1, {})
    assert message in capsys.readouterr().err
    assert not (tmp_path / "work").exists()


def covered(name):
    """The paper's rows that a study's evaluations stand for."""
    for job in jobs_of(name).values():
        settings = job.record.settings
        for fusion in settings["Evaluation.fusion"]:
            if fusion == "auto":
                trained = job.record.start if "Episodes.fusion" not in settings else None
                fusion = (
                    settings.get("Episodes.fusion") or (trained or job.record.name).split("_")[0]
                )
            for shots in [0] if fusion == "zero-shot" else settings["Protocol.shots"]:
                for change in settings["Protocol.perturbations"]:
                    yield job.record.paper, fusion, shots, change


@pytest.mark.parametrize(
    ("name", "tables"),
    [("table7", ["7"]), ("table8", ["8"]), ("shots", ["9"]), ("perturbations", ["10", "11"])],
)
def test_the_studies_cover_the_papers_tables(name, tables):
    rows = {
        (
            f"{row['size']}/{row['init']}",
            row["method"].replace("_", "-"),
            int(row["shots"]),
            row["perturbation"],
        )
        for row in csv.DictReader(paper.RESULTS.read_text().splitlines())
        if row["table"] in tables
    }
    runnable = {row for row in rows if row[1] in (*METHODS, *OTHER_NAMES)}
    assert len(runnable) >= 8
    assert runnable <= set(covered(f"studies/{name}.gin"))


def test_the_other_studies_expand():
    sizes = {"released": 23, "learning_rate": 5, "smoke": 3, "table12": 8, "table14": 3}
    assert {name: len(jobs_of(f"studies/{name}.gin")) for name in sizes} == sizes
    shipped = {path.stem for path in gin_files.PACKAGED.glob("studies/*.gin")}
    assert shipped == {*sizes, "table7", "table8", "shots", "perturbations"}


def test_the_smoke_study_survives_a_kill(data_dir, tmp_path):
    command = [sys.executable, "-m", "fidicl_jax", "study", "--gin_file", "studies/smoke.gin"]
    command += ["--workdir", tmp_path, "--data-dir", data_dir]
    options = {"env": os.environ | {"JAX_NUM_CPU_DEVICES": "1"}, "timeout": 900}
    with subprocess.Popen(command, env=options["env"]) as first:
        while first.poll() is None and not (tmp_path / "rate-0.01/checkpoints/10").exists():
            time.sleep(0.1)
        first.kill()
    assert first.returncode == -signal.SIGKILL
    finished = {path: path.stat().st_mtime_ns for path in (tmp_path / "rate-0.001").rglob("*")}
    subprocess.run(command, check=True, **options)
    assert finished == {path: path.stat().st_mtime_ns for path in finished}
    with (tmp_path / "results.csv").open(newline="") as file:
        assert {row["run"] for row in csv.DictReader(file)} == {"rate-0.001", "rate-0.01"}
    assert main(["report", str(tmp_path)]) == 0
