"""Result folders and studies with made-up scores."""

import json
from statistics import fmean

import numpy as np
from bs4 import BeautifulSoup

from fidicl_jax.cli.main import main
from fidicl_jax.data import metrics, paper
from fidicl_jax.results.folder import Cell, EvaluationRecord, Result, ResultFolder
from fidicl_jax.results.sample import Query, QuerySample
from fidicl_jax.results.study_folder import StudyFolder, StudyRun
from fidicl_jax.results.summary import task_means

SEVEN = paper.SUITES["meta_test_7"]
HOSTILE = "</script></title></svg><img id=planted src=x><script>document.title=1</script>"
HOSTILE += "\"'{{7*7}}\x1b[2J"
TEX, SPREADSHEET = r"[a] _ % & \input{x} $b$ #~^ -- <|>", "=1+1"


def write(
    path,
    *plans,
    seeds=(0, 1),
    own=("one", "two"),
    drop=lambda cell: False,
    rows=12,
    text=None,
    skill=None,
    luck=0,
    f1=(),
    **run,
):
    """Each plan is tasks, fusion, shots and perturbation. The first choice is the right one.

    With `text`, the folder has a sample of its queries. `skill` favours some methods, and the
    tasks in `f1` are scored by macro-F1.
    """
    folder, random, templates = ResultFolder(path), np.random.default_rng(luck), {}
    for tasks, fusion, shots, perturbation in plans:
        for task in tasks:
            facts = paper.HELD_OUT.get(task)
            templates[task] = facts.templates if facts else list(own)
            extra = facts.zero_shot_templates if facts and not shots else []
            for index, template in enumerate(templates[task] + extra):
                name = f"{list(templates).index(task)}-{index}"
                if text:
                    folder.add_sample(name, _sample(task, template, text, rows))
                for seed in seeds if shots else [0]:
                    cell = Cell(task, template, fusion, shots, seed, perturbation)
                    drawn = random.normal([(skill or {}).get(fusion, 0), 0], size=(rows, 2))
                    result = Result(cell, 0, [*range(rows)], [0] * rows, drawn.round(2).tolist())
                    if task in f1:
                        answers, metric = (
                            [*map(str, result.predictions)],
                            metrics.find("", "macro-f1"),
                        )
                        values = metric.by_query(["0"] * rows, answers, result.rows)
                        result = result._replace(metrics={metric.name: values})
                    if not drop(cell):
                        folder.add(name, result)
    usual = {"model": "google/flan-t5-small", "identity": {"limit": None}, "query_rows": {}}
    rest = {"config": {}, "versions": {}, "data_hashes": {}, "finished": True}
    folder.write_record(EvaluationRecord(templates=templates, **usual | rest | run))
    return path


def _sample(task, template, text, rows):
    queries = [Query(row, f"{text} {row}", ["yes", text], "yes") for row in range(rows)]
    return QuerySample(task=task, template=template, hashes=[text], majority={}, queries=queries)


def plan(tasks, fusion="fid", shots=16, perturbation="none"):
    return tasks, fusion, shots, perturbation


def suite_mean(results, tasks):
    means = task_means((result.cell, result.accuracy) for result in results)
    return fmean(means[task] for task in tasks)


def study(path, *runs, baseline=None):
    StudyFolder(path).write([StudyRun(**{"status": "finished"} | run) for run in runs], baseline)
    return path


def log(path, losses, scores=(), exported=None):
    """Validation comes every ten steps."""
    path.mkdir(parents=True, exist_ok=True)
    for name, key, values, every in (
        ("metrics", "loss", losses, 1),
        ("validation", "accuracy", scores, 10),
    ):
        lines = (json.dumps({"step": n * every, key: one}) for n, one in enumerate(values, 1))
        (path / f"{name}.jsonl").write_text("".join(f"{line}\n" for line in lines))
    summary = {"format_version": 1, "settings": {}, "exported": exported}
    (path / "training.json").write_text(json.dumps(summary))
    return path


def page_of(folder, *arguments):
    assert main(["report", str(folder), *arguments]) == 0
    return BeautifulSoup((folder / "report.html").read_bytes(), "html.parser")
