"""Learn to predict scores from a table of experiments, and say how well that works."""

import argparse
import json
from dataclasses import fields
from pathlib import Path
from typing import Any

from fidicl_jax.cli import options, terminal
from fidicl_jax.crosstask.forecast import bigbench
from fidicl_jax.crosstask.forecast.baselines import BASELINES
from fidicl_jax.crosstask.forecast.job import MLP, Forecast
from fidicl_jax.crosstask.forecast.mlp import Mlp
from fidicl_jax.crosstask.forecast.small_bench import GREEDY, SEARCHES
from fidicl_jax.data.tables import ReadOptions
from fidicl_jax.io.paths import as_path

FORMAT_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("records (lists are separated by commas)").add_argument
    add("--records", type=Path, required=True, metavar="FILE", help="an experiment a row")
    add("--target", metavar="COLUMN", help="what to predict (default: score)")
    add("--features", type=options.names, metavar="A,B", help="default: every other column")
    add("--keep", action="append", metavar="COLUMN=VALUE", help="only such rows; * is any text")
    add("--drop", action="append", metavar="COLUMN=VALUE", help="no such rows")
    add("--task-column", metavar="NAME", help="default: subtask or task")
    add("--columns", type=options.names, metavar="A,B", help="names, for a file with no header")
    add("--sheet", metavar="NAME", help="the workbook's sheet")
    add("--separator", metavar="CHAR", help="default: found from the header")
    add("--encoding", metavar="NAME", help="for text that is not Unicode or Windows-1252")

    add = parser.add_argument_group("cross-validation").add_argument
    add("--predictors", type=options.names, help=f"all, or {MLP} (default), {', '.join(BASELINES)}")
    add("--group-by", type=options.names, metavar="A,B", help="rows alike in these share a fold")
    add("--split", choices=bigbench.SPLITS, help="one of the paper's groupings of BIG-bench")
    add("--folds", type=options.positive, metavar="N", help="default: 10")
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
    add("--search", choices=SEARCHES, help=f"default: {GREEDY}")
    add("--tries", type=options.positive, metavar="N", help="of the random search")
    add("--family-column", metavar="NAME", help="default: model_family")
    add("--dev-family", metavar="NAME", help="guides the search (default: GPT, or the largest)")
    add("--test-family", metavar="NAME", help="hidden from it (default: Gopher, or the next)")


def run(args: argparse.Namespace) -> None:
    args.output = as_path(args.output) if args.output else None
    reading, mlp = _fill(ReadOptions, args), _fill(Mlp, args)
    found = _fill(Forecast, args, reading=reading, mlp=mlp).run()
    if args.json:
        print(json.dumps({"format_version": FORMAT_VERSION, **found}))
    elif args.small_bench:
        print(*map(terminal.plain, found["tasks"]), f"Mean test R2: {found['r2']:.3f}", sep="\n")
    else:
        title = "{records:,} records: the mean and standard deviation over {folds} folds"
        cells = "{rmse:.4g} ±{rmse_std:.2g}", "{r2:.3f} ±{r2_std:.3f}"
        rows = [[name, *(c.format(**x) for c in cells)] for name, x in found["predictors"].items()]
        terminal.print_table(title.format(**found), ["predictor", "RMSE", "R2"], rows)


def _fill(cls: Any, args: argparse.Namespace, **others: Any) -> Any:
    """Makes the dataclass `cls` from the flags that were given and are named as its fields."""
    flags = {field.name: getattr(args, field.name, None) for field in fields(cls)}
    return cls(**{name: value for name, value in flags.items() if value is not None}, **others)
