"""Times `fidicl report` on a study with every row of Table 7, at its full size.

Scores and text are random. Each run has all the paper's tasks, templates, seeds and queries.
"""

import argparse
import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from fidicl_jax.data import paper
from fidicl_jax.report import published
from fidicl_jax.results.folder import Cell, EvaluationRecord, Result, ResultFolder
from fidicl_jax.results.sample import Query, QuerySample
from fidicl_jax.results.study_folder import FINISHED, StudyFolder, StudyRun

_CHOICES = {"hellaswag": 4, "cb": 3, "anli_r1": 3, "anli_r2": 3, "anli_r3": 3}  # others have 2
_TEXT, _SAMPLED = "word " * 100, 200


def write_run(folder: ResultFolder, fusion: str, shots: int, random: np.random.Generator) -> None:
    for task, facts in paper.HELD_OUT.items():
        rows, choices = [*range(facts.query_rows)], _CHOICES.get(task, 2)
        gold = [row % choices for row in rows]
        queries = [Query(row, _TEXT, ["a choice"] * choices, "a choice") for row in rows[:_SAMPLED]]
        for number, template in enumerate(facts.templates):
            sample = QuerySample(
                task=task, template=template, hashes=[], majority={}, queries=queries
            )
            folder.add_sample(name := f"{task}-{number}", sample)
            for seed in paper.SEEDS if shots else [0]:
                scores = random.normal(-5, size=(len(rows), choices)).astype(np.float32).tolist()
                cell = Cell(task, template, fusion, shots, seed, "none")
                folder.add(name, Result(cell, 0, rows, gold, scores))
    record = EvaluationRecord(
        model="random",
        identity={},
        config={},
        versions={},
        templates={task: facts.templates for task, facts in paper.HELD_OUT.items()},
        data_hashes={},
        query_rows={task: facts.query_rows for task, facts in paper.HELD_OUT.items()},
        finished=True,
    )
    folder.write_record(record)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.report", description=__doc__)
    parser.add_argument("--workdir", type=Path, required=True, help="gets 2 GB, and keeps it")
    study, runs = StudyFolder(parser.parse_args().workdir), []
    for model, shots, _ in published.rows():
        if model.table == 7 and model != published.BASELINE and model.init != "quoted":
            name = f"{model.size}-{model.init}-{model.fusion}-{shots}"
            runs.append(StudyRun(name=name, status=FINISHED, paper=f"{model.size}/{model.init}"))
            if not (folder := study.results(name)).exists():
                write_run(folder, model.fusion, shots, np.random.default_rng(len(runs)))
    study.write(runs, None)
    began = time.perf_counter()
    command = [sys.executable, "-m", "fidicl_jax", "report", str(study.path)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    seconds, size = time.perf_counter() - began, (study.path / "report.html").stat().st_size
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6
    print(
        f"{len(runs)} runs: {seconds:.0f} s, {peak:.1f} GB of memory, a page of {size / 1e6:.1f} MB"
    )


if __name__ == "__main__":
    main()
