"""Describe a saved classifier, score it on held-out rows, and calibrate its threshold."""

import argparse
import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

from fidicl_jax.api.check import Check, check_file
from fidicl_jax.cli import options, terminal
from fidicl_jax.predict.evaluation import Evaluation
from fidicl_jax.predict.settings import Threshold
from fidicl_jax.predict.thresholds import Calibration

_SHOWN, _SHOWN_SHOTS = 10, 40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--classifier", metavar="FILE", required=True, help="a saved classifier")
    add("--labelled", metavar="FILE", help="held-out rows (without them, it is only described)")
    add("--none-label", metavar="LABEL", help="the label of rows that ought to be rejected")
    add("--json", action="store_true", help="print everything as JSON")
    add("--errors", metavar="FILE", help="gets the mistakes: .csv, .jsonl or .parquet")
    add("--report", metavar="FILE.html", help="gets the results as a page")

    add = parser.add_argument_group("calibrating").add_argument
    add("--precision", type=float, metavar="P", help="find a threshold that promises this")
    add("--per-class", action="store_true", help="promise it for each class")
    add("--save-classifier", metavar="FILE", help="keep the classifier with that threshold")
    add("--include-model", action="store_true", help="save a folder with the weights too")
    options.add_models(parser.add_argument_group("models, if they have moved"))
    options.add_reading(parser)


def run(args: argparse.Namespace) -> None:
    found = check_file(**options.arguments(args, "json"))
    if args.json:
        print(json.dumps(_flat(found), indent=2))
    elif found.evaluation is None:
        _print_classifier(found.classifier)
    else:
        _print_evaluation(found.evaluation)
        if found.calibration:
            _print_threshold(found.threshold, found.calibration)


def _flat(found: Check) -> dict[str, Any]:
    """Puts what was asked for at the top level."""
    values = asdict(found)
    return values["classifier"] if found.evaluation is None else values.pop("evaluation") | values


def _share(value: float | None) -> str:
    return "" if value is None else f"{value:.1%}"


def _table(title: str, rows: list[dict[str, Any]], most: int | None = None) -> None:
    def cell(name: str, value: Any) -> str:
        if name == "threshold" or not isinstance(value, float | None):
            text = f"{value:.4f}" if isinstance(value, float) else str(value)
            return text if len(text) <= 70 else f"{text[:67]}..."
        return _share(value)

    if rows:
        cells = [[cell(*pair) for pair in row.items()] for row in rows[:most]]
        rest = len(rows) - len(cells)
        terminal.print_table(title, [*rows[0]], cells, f"and {rest:,} more" if rest else "")


def _between(interval: Iterable[float]) -> str:
    return "(95% interval {:.1%} to {:.1%})".format(*interval)


def _print_evaluation(found: Evaluation) -> None:
    print(
        f"Accuracy on {found.rows:,} rows: {found.accuracy:.1%} {_between(found.accuracy_interval)}"
    )
    print(f"Macro-F1: {found.macro_f1:.1%} {_between(found.macro_f1_interval)}")
    if found.coverage < 1 and found.precision is not None:
        print(f"{found.coverage:.1%} of rows got a label, and {found.precision:.1%} are right.")
    print()
    _table("Classes", [{"class": name} | scores for name, scores in found.classes.items()])
    _table("Confusions", found.confusions, _SHOWN)
    _table("Labels that may be wrong", found.suspects, _SHOWN)
    _table("Precision against coverage, on these rows", found.curve[::-2][::-1])


def _print_threshold(threshold: Threshold, promise: Calibration | None) -> None:
    if isinstance(threshold, Mapping):
        each = ((name, "never given" if t is None else t) for name, t in threshold.items())
        _table("Thresholds", [{"class": name, "threshold": value} for name, value in each])
    elif threshold is not None:
        print(f"Threshold: {threshold:.4f}")
    if promise:
        print(
            f"With {promise.confidence:.0%} confidence, at least {100 * promise.precision:g}% of "
            f"its labels are right{' in each class' * promise.per_class}. It gave one to "
            f"{promise.coverage:.1%} of {promise.rows:,} held-out rows."
        )


def _print_classifier(found: dict[str, Any]) -> None:
    for name in ("model", "encoder", "student", "fusion", "template"):
        if found[name]:
            print(terminal.plain(f"{name.capitalize()}: {found[name]}"))
    _print_threshold(
        found["threshold"], found["calibration"] and Calibration(**found["calibration"])
    )
    check, shots = found["self_check"], {shot["shot"]: shot for shot in found["shots"]}
    if check:
        print(
            f"Self-check: {check['accuracy']:.1%} of {check['shots']:,} shots are right when left "
            f"out {_between(check['interval'])}"
        )
    print()
    measures = ("precision", "recall") if check else ()
    classes = [
        {"class": name, "shots": count}
        | {measure: check[measure].get(name) for measure in measures}
        for name, count in found["classes"].items()
    ]
    _table("Classes", classes)
    if check:
        suspects = [one | {"text": shots[one["shot"]]["text"]} for one in check["suspects"]]
        _table("Shots that may be mislabelled", suspects, _SHOWN)
    listed = [{name: shot[name] for name in ("shot", "label", "text")} for shot in shots.values()]
    _table("Shots (--json lists them all)", listed, _SHOWN_SHOTS)
