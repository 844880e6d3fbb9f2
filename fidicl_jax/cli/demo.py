"""Route a few help-desk messages, then time FiD's cache against concatenation."""

import argparse
import time
from dataclasses import replace
from pathlib import Path

from fidicl_jax.cli import options, results
from fidicl_jax.data.tables import ReadOptions
from fidicl_jax.model.loading import DEFAULT_MODEL, open_model
from fidicl_jax.predict.predictor import Predictor
from fidicl_jax.predict.prompt import Prompt
from fidicl_jax.predict.rows import RowReader
from fidicl_jax.predict.settings import Settings
from fidicl_jax.predict.task import Task

DATA = Path(__file__).with_name("demo_data")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)


def run(args: argparse.Namespace) -> None:
    reader = RowReader(Prompt())
    support, queries = (
        reader.open(DATA / name, ReadOptions(), labelled=True, limit=None)
        for name in ("support.csv", "queries.csv")
    )
    task = Task.build(list(reader.items(support)), source="the demo")
    print(
        f"Routing {len(queries)} help-desk messages from {len(support)} examples "
        "(all model-written and model-labelled).",
        flush=True,
    )
    checkpoint = open_model(args.model or DEFAULT_MODEL, args.dtype or "auto")
    predictor = Predictor.fit(checkpoint, task, reader.prompt, Settings())
    settings = predictor.settings
    results.Job(predictor, reader, queries).run(None)

    print("\nThe time a query takes with the examples in context, once compiled:", flush=True)
    items, seconds = list(reader.items(queries)), {}
    for fusion, how in (
        ("fid", "encodes the examples once, and caches them"),
        ("concat", "encodes them again with every query"),
    ):
        predictor = Predictor(checkpoint, task, reader.prompt, replace(settings, fusion=fusion))
        list(predictor.predict(items))
        start = time.perf_counter()
        list(predictor.predict(items))
        seconds[fusion] = (time.perf_counter() - start) / len(items)
        print(f"  {fusion:<7}{1000 * seconds[fusion]:>7,.0f} ms  {how}", flush=True)
    print(f"FiD ran at {seconds['concat'] / seconds['fid']:.1f} times the speed of concatenation.")
    print("\nOn your own files: fidicl predict --support labelled.csv --queries rows.csv")
