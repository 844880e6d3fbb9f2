"""Learn to predict scores from a table of experiments, and say how well that works."""

import argparse
import json
from collections import Counter
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fidicl_jax.cli import options, terminal
from fidicl_jax.crosstask.forecast import bigbench, validation
from fidicl_jax.crosstask.forecast.baselines import BASELINES, BY_SYSTEM, Learner
from fidicl_jax.crosstask.forecast.features import Problem
from fidicl_jax.crosstask.forecast.mlp import Mlp
from fidicl_jax.crosstask.forecast.records import MAX_RECORDS, Records, number
from fidicl_jax.crosstask.forecast.small_bench import GREEDY, SEARCHES, SmallBench
from fidicl_jax.data.tables import ReadOptions, check_output, open_table
from fidicl_jax.data.tables.columns import name_key
from fidicl_jax.data.tables.output import write_beside
from fidicl_jax.errors import InputError, quote, unknown, warn
from fidicl_jax.io import progress
from fidicl_jax.io.paths import as_path
from fidicl_jax.predict.journal import claimed

FORMAT_VERSION = 1
MLP = "mlp"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("records (lists are separated by commas)").add_argument
    add("--records", type=Path, required=True, metavar="FILE", help="an experiment a row")
    add("--target", default="score", metavar="COLUMN", help="what to predict (default: score)")
    add("--features", type=options.names, metavar="A,B", help="default: every other column")
    add(
        "--keep",
        action="append",
        default=[],
        metavar="COLUMN=VALUE",
        help="only such rows; * is any text",
    )
    add("--drop", action="append", default=[], metavar="COLUMN=VALUE", help="no such rows")
    add("--task-column", metavar="NAME", help="default: subtask or task")
    add("--columns", type=options.names, metavar="A,B", help="names, for a file with no header")
    add("--sheet", metavar="NAME", help="the workbook's sheet")
    add("--separator", metavar="CHAR", help="default: found from the header")
    add("--encoding", metavar="NAME", help="for text that is not Unicode or Windows-1252")

    add = parser.add_argument_group("cross-validation").add_argument
    add(
        "--predictors",
        type=options.names,
        default=[MLP],
        help=f"all, or of {MLP} (default), {', '.join(BASELINES)}",
    )
    add("--group-by", type=options.names, metavar="A,B", help="rows alike in these share a fold")
    add("--split", choices=bigbench.SPLITS, help="one of the paper's groupings of BIG-bench")
    add("--folds", type=options.positive, default=10, metavar="N", help="default: 10")
    add("--json", action="store_true", help="print one JSON object")
    add("--predict", type=Path, metavar="FILE", help="settings that were never run")
    add("--output", metavar="FILE", help="for their predictions: .csv, .jsonl or .parquet")

    add = parser.add_argument_group("the MLP").add_argument
    add("--widths", type=options.numbers, metavar="N,N", help="default: 128,64,32,16")
    for name, kind in (("rate", float), ("batch", int), ("dropout", float), ("l2", float)):
        add(f"--{name}", type=kind, metavar="X", help=f"default: {getattr(Mlp, name)}")
    add("--epochs", type=options.positive, metavar="N", help="default: 30, or 3,000 updates")

    add = parser.add_argument_group("small-bench search, in place of cross-validation").add_argument
    add("--small-bench", type=options.positive, metavar="N", help="how many tasks to find")
    add("--search", choices=SEARCHES, default=GREEDY, help=f"default: {GREEDY}")
    add("--tries", type=options.positive, default=5000, metavar="N", help="of the random search")
    add("--family-column", default="model_family", metavar="NAME", help="default: model_family")
    add(
        "--dev-family",
        metavar="NAME",
        help="which guides the search (default: GPT, or the largest)",
    )
    add("--test-family", metavar="NAME", help="hidden from it (default: Gopher, or the next)")


def run(args: argparse.Namespace) -> None:
    learners = _learners(args)
    _check_flags(args)
    with claimed(args.output and as_path(args.output)):
        _forecast(args, learners)


def _forecast(args: argparse.Namespace, learners: dict[str, Learner]) -> None:
    reading = ReadOptions(
        encoding=args.encoding, separator=args.separator, columns=args.columns, sheet=args.sheet
    )
    records = Records.read(args.records, args.target, reading, args.keep, args.drop)
    if bigbench.recognises(records):
        before, records = len(records.scores), bigbench.filtered(records).checked(args.target)
        terminal.say(f"BIG-bench's filters keep {len(records.scores):,} of {before:,} records.")
    names = list(dict.fromkeys(map(records.name, args.features or records.columns)))
    usual = [
        name for key in ("subtask", "task") for name in records.columns if name_key(name) == key
    ]
    task = records.name(args.task_column) if args.task_column else next(iter(usual), None)
    terminal.say(f"Features: {', '.join(names)}.")
    problem, first = Problem.of(records, names, task), next(iter(learners.values()))
    found: dict[str, Any] = {"records": len(records.scores), "features": names}
    if args.small_bench:
        found |= _search(args, records, problem, first, task)
    else:
        if args.predict:
            _predict(args, records, names, task, first)
        found |= _cross_validate(args, records, problem, learners)
    if args.json:
        print(json.dumps({"format_version": FORMAT_VERSION, **found}))
    elif args.small_bench:
        print(*map(terminal.plain, found["tasks"]), f"Mean test R2: {found['r2']:.3f}", sep="\n")
    else:
        rows = [
            [
                name,
                "{rmse:.4g} ±{rmse_std:.2g}".format(**one),
                "{r2:.3f} ±{r2_std:.3f}".format(**one),
            ]
            for name, one in found["predictors"].items()
        ]
        title = (
            f"{found['records']:,} records: the mean and standard deviation over {args.folds} folds"
        )
        terminal.print_table(title, ["predictor", "RMSE", "R2"], rows)


def _learners(args: argparse.Namespace) -> dict[str, Learner]:
    given = {field.name: getattr(args, field.name) for field in fields(Mlp)}
    known: dict[str, Learner] = {
        MLP: Mlp(**{name: one for name, one in given.items() if one is not None}),
        **BASELINES,
    }
    names = list(known) if list(args.predictors) == ["all"] else args.predictors
    if strangers := [name for name in names if name not in known]:
        raise unknown("predictor", strangers[0], known)
    return {name: known[name] for name in names}


def _check_flags(args: argparse.Namespace) -> None:
    if bool(args.predict) != bool(args.output):
        raise InputError("--predict and --output go together")
    if args.split and args.group_by:
        raise InputError("give --split or --group-by, not both")
    if args.small_bench and (args.predict or args.split or args.group_by):
        raise InputError("--small-bench does not go with --predict, --split or --group-by")
    if args.output:
        check_output(output := as_path(args.output))
        if output.resolve() in (args.records.resolve(), args.predict.resolve()):
            raise InputError(f"{output} is named twice, and writing it would lose its contents")


def _cross_validate(
    args: argparse.Namespace, records: Records, problem: Problem, learners: dict[str, Learner]
) -> dict[str, Any]:
    together = args.group_by or bigbench.SPLITS.get(args.split, ())
    groups = records.groups(together) if together else np.arange(len(records.scores))
    folds, results = validation.folds(groups, args.folds), {}
    for name, learner in learners.items():
        scored = (validation.score_fold(problem, learner, fold) for fold in folds)
        results[name] = validation.summary(list(progress.track(scored, len(folds), "folds")))
    return {
        **next(iter(results.values())),
        "folds": len(folds),
        "group_by": list(together),
        "predictors": results,
    }


def _predict(
    args: argparse.Namespace, records: Records, names: list[str], task: str | None, learner: Learner
) -> None:
    wanted = {name: [name] for name in (*names, *filter(None, [task]))}
    table = open_table(
        args.predict, wanted, {}, ReadOptions(encoding=args.encoding), MAX_RECORDS + 1
    )
    whole, count = records.with_unrun(table), len(records.scores)
    for name in names:
        old, new = ({*part} - {""} for part in np.split(whole.columns[name], [count]))
        texts = sorted(value for value in new - old if np.isnan(number(value)))
        if texts and name != task and np.isfinite([*map(number, old)]).all():
            raise InputError(
                f"{args.predict}: {name} is a number in the records, unlike {quote(texts[0])}"
            )
        if texts:
            warn(f"no record has the {name} {quote(texts[0])}, so the forecast knows nothing of it")
    problem = Problem.of(whole, names, task)
    systems = problem.system if learner in map(BASELINES.get, BY_SYSTEM) else None
    if systems is not None and (strange := (systems[count:] > systems[:count].max()).sum()):
        warn(f"{strange:,} rows mix their settings anew, so this predictor goes by the task alone")
    values = validation.predict_unrun(problem, learner)
    with write_beside(as_path(args.output), table, {"prediction": pa.float64()}) as write:
        for row, value in zip(table, values.tolist(), strict=True):
            write(row, value)
    terminal.say(f"Wrote {args.output}.")


def _search(
    args: argparse.Namespace, records: Records, problem: Problem, learner: Learner, task: str | None
) -> dict[str, Any]:
    if task is None:
        raise InputError("the search needs each record's task; name it with --task-column")
    families = records.columns[records.name(args.family_column)]
    by_size = [name for name, _ in Counter(families).most_common()]
    given = args.dev_family, args.test_family
    spare = (
        name
        for name in dict.fromkeys(["GPT", "Gopher", *by_size])
        if name in by_size and name not in given
    )
    dev, test = (name or next(spare, "") for name in given)
    bench = SmallBench(problem, learner, records.columns[task], families)
    chosen = bench.search(args.small_bench, args.search, dev, test, args.tries)
    return {
        "tasks": chosen,
        "dev_family": dev,
        "test_family": test,
        "r2": bench.final_score(chosen),
    }
