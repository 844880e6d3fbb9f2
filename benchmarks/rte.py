"""The RTE workload as text, and this package's way to score it."""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2
import numpy as np
import yaml

from benchmarks import common
from fidicl_jax.fusion.layout import Arrangement
from fidicl_jax.learners.fusion import FittedFusion
from fidicl_jax.model.checkpoint import Checkpoint
from fidicl_jax.predict.models import Models
from fidicl_jax.predict.predictor import Predictor
from fidicl_jax.predict.prompt import Prompt
from fidicl_jax.predict.settings import Settings
from fidicl_jax.predict.task import FewShotTask, Item

MODEL = "google/flan-t5-base"


class Rte(NamedTuple):
    shots: list[tuple[str, str]]
    queries: list[str]
    choices: list[str]
    gold: list[int]


def load(mirror: Path, split: str = "validation") -> Rte:
    """Seed 0's shots, under promptsource's `GPT-3 style` template."""
    text = (mirror / "templates/super_glue/rte/templates.yaml").read_text()
    templates = yaml.safe_load(re.sub(r"!Template\w*", "", text))["templates"].values()
    entry = next(entry for entry in templates if entry["name"] == "GPT-3 style")
    choices = [choice.strip() for choice in entry["answer_choices"].split("|||")]
    template = jinja2.Template(entry["jinja"].split("|||")[0])
    shots = common.read_rows(mirror / "fewshot/super_glue_rte/0.jsonl")
    queries = common.read_rows(mirror / f"raw/super_glue/rte/{split}.jsonl")
    return Rte(
        [(template.render(row), choices[row["label"]]) for row in shots],
        [template.render(row) for row in queries],
        choices,
        [row["label"] for row in queries],
    )


def predictor(checkpoint: Checkpoint, rte: Rte, fusion: str, layout: str = "paper") -> Predictor:
    task = FewShotTask.build(
        [Item("", {"text": x}, y) for x, y in rte.shots], rte.choices, source="RTE"
    )
    with warnings.catch_warnings(action="ignore"):  # that the model was not trained for fusion
        return Predictor.fit(
            Models(checkpoint), task, Prompt("{{ text }}"), Settings(fusion=fusion, layout=layout)
        )


def arrangement(predictor: Predictor) -> Arrangement:
    """Returns how a fusion method's predictor lays out its shots, for counting FLOPs."""
    assert isinstance(predictor.fitted, FittedFusion)
    return predictor.fitted.scorer.arrangement


def scores(fitted: Predictor, queries: Sequence[str]) -> np.ndarray:
    with warnings.catch_warnings(action="ignore"):  # that a query was cut
        return np.array(
            [one.scores for one in fitted.predict(Item("", {"text": q}) for q in queries)]
        )
