"""The paper's figures, and which of them belong beside a given model's."""

import csv
import re
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from statistics import fmean
from typing import NamedTuple

from fidicl_jax.data import paper
from fidicl_jax.report.intervals import Estimate

SHOTS = 16
MAIN, SHOT_CURVE, PERTURBED = (7, 8), (9,), (10, 11)  # the paper's table numbers

_SIZES = {"base": "Base", "large": "Large", "xl": "XL", "xxl": "XXL"}
_SIZE_WORDS = {size: size for size in _SIZES} | {"3b": "xl", "11b": "xxl"}
_INITS = {"t5_lm": "T5-LM", "t0": "T0", "t0_public": "BigScience T0", "quoted": "(quoted)"}
_DECODER_ONLY = {  # of Table 12, by the Hub's names, old and new
    **{
        f"{owner}gpt2{size}": f"gpt2{size}"
        for owner in ("", "openai-community/")
        for size in ("", "-medium", "-large", "-xl")
    },
    **{f"EleutherAI/{name}": name for name in ("gpt-neo-2.7B", "gpt-j-6b")},
}
_CHECKPOINTS = {
    "bigscience/T0_3B": ("xl", "t0_public", "zero-shot"),
    "bigscience/T0": ("xxl", "t0_public", "zero-shot"),
    **{f"google/t5-{size}-lm-adapt": (size, "t5_lm", "zero-shot") for size in _SIZES},
    **{
        f"qinyuany/my-t0-{word}": (_SIZE_WORDS[word], "t0", "zero-shot")
        for word in ("base", "large", "3b")
    },
    **{
        f"qinyuany/{fusion}-icl-{init.replace('_', '-')}-{word}": (_SIZE_WORDS[word], init, fusion)
        for fusion in ("concat", "fid", "ensemble")
        for init, largest in (("t5_lm", "xl"), ("t0", "3b"))
        for word in ("base", "large", largest)
    },
}


class PaperModel(NamedTuple):
    """A model and method in one of the paper's tables."""

    table: int
    size: str
    init: str
    fusion: str

    def __str__(self) -> str:
        if self.size in _DECODER_ONLY.values():
            return self.size
        return f"{_SIZES[self.size]} {_INITS[self.init]}" if self.size in _SIZES else "baseline"

    @property
    def shots(self) -> int:
        """The number of shots behind its main figures."""
        return SHOTS if (SHOTS, "none") in _figures()[self] else 0

    @property
    def settings(self) -> Collection[tuple[int, str]]:
        """Each number of shots and perturbation that the paper has figures for."""
        return _figures()[self].keys()

    def mean(self, tasks: Sequence[str], shots: int, perturbation: str = "none") -> Estimate | None:
        """Returns the mean over `tasks`, or None unless the paper has every one of them."""
        figures = _figures()[self].get((shots, perturbation), {})
        if not tasks or not figures.keys() >= set(tasks):
            return None
        return Estimate(fmean(figures[task] for task in tasks))

    def is_checkpoint(self, model: str) -> bool:
        """Returns whether `model` names the published weights behind these figures."""
        name = model_name(model)
        return _CHECKPOINTS.get(name) == self[1:] or _DECODER_ONLY.get(name) == self.size


BASELINE = PaperModel(7, "none", "none", "majority-or-random")


def model_name(model: str) -> str:
    """Returns the Hub name of a snapshot in the Hub's cache, and any other name as it is."""
    cached = re.search(r"models--([^/]+?)--([^/]+)/snapshots/[^/]+$", model)
    return f"{cached[1]}/{cached[2]}" if cached else model


def short_name(model: str) -> str:
    """Returns the last part of a model's name. A training run's export is named after the run."""
    return model_name(model).rstrip("/").removesuffix("/export").rpartition("/")[2]


def has(model: str) -> bool:
    """Returns whether the paper has figures for this decoder-only model."""
    return model_name(model) in _DECODER_ONLY


def nearest(model: str, fusions: Iterable[str], tables: Collection[int]) -> list[PaperModel]:
    """Returns the paper's model that is most like `model`, for each of `fusions` in `tables`."""
    if tables == MAIN and (own := _DECODER_ONLY.get(model_name(model))):
        found = [other for other in _figures() if other.size == own]
        return [other for fusion in fusions for other in found if other.fusion == fusion]
    size, init = _size_and_init(model)
    sizes = list(_SIZES)

    def distance(other: PaperModel) -> tuple[int, bool, int]:
        return abs(sizes.index(other.size) - sizes.index(size)), other.init != init, other.table

    candidates = [
        other
        for other, settings in _figures().items()
        # This leaves out the 3B concatenation models, which were trained on 4 shots.
        if other.table in tables and settings.keys() & {(0, "none"), (SHOTS, "none")}
    ]
    groups = ([other for other in candidates if other.fusion == fusion] for fusion in fusions)
    return list(dict.fromkeys(min(group, key=distance) for group in groups if group))


def _size_and_init(model: str) -> tuple[str, str]:
    """Guesses from the name. T0 stands for any instruction-tuned model, Base for any smaller."""
    name = model_name(model)
    if name in _CHECKPOINTS:
        return _CHECKPOINTS[name][:2]
    words = re.split(r"[^a-z0-9]+", short_name(name).lower())
    size = next((_SIZE_WORDS[word] for word in words if word in _SIZE_WORDS), "base")
    return size, "t5_lm" if "lm" in words else "t0"


@cache
def rows() -> dict[tuple[PaperModel, int, str], dict[str, float]]:
    """Returns the printed figures by model, shots and perturbation. Averages are `avg_<suite>`."""
    found: dict[tuple[PaperModel, int, str], dict[str, float]] = {}
    with paper.RESULTS.open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            fusion = row["method"].replace("_", "-")
            model = PaperModel(int(row["table"]), row["size"], row["init"], fusion)
            figures = found.setdefault((model, int(row["shots"]), row["perturbation"]), {})
            figures[row["task"]] = float(row["accuracy"])
    return found


@cache
def _figures() -> dict[PaperModel, dict[tuple[int, str], dict[str, float]]]:
    """Returns the tasks' figures alone, by model and then by shots and perturbation."""
    found: dict[PaperModel, dict[tuple[int, str], dict[str, float]]] = {}
    for (model, shots, perturbation), figures in rows().items():
        if tasks := {task: figures[task] for task in figures if task in paper.HELD_OUT}:
            found.setdefault(model, {})[shots, perturbation] = tasks
    return found
