"""Describes a saved classifier from its file alone, with no model."""

from collections import Counter
from dataclasses import asdict
from typing import Any

import numpy as np

from fidicl_jax.learners.readout import stored
from fidicl_jax.predict.self_check import SelfCheck, self_check
from fidicl_jax.predict.storage import Saved


def saved_self_check(saved: Saved) -> SelfCheck | None:
    task, held_out = saved.task, stored.leave_one_out(saved.state)
    return held_out and self_check(
        held_out, task.label_table, task.classes, multi_label=task.multi_label, numbers=task.numbers
    )


def describe(saved: Saved) -> dict[str, Any]:
    """Returns plain values, which JSON can hold."""
    task, pins = saved.task, saved.pins
    counts = Counter(label for shot in task.shots for label in shot.all_labels)
    check = None
    if found := saved_self_check(saved):
        precision = {name: None if np.isnan(p) else p for name, p in found.precision.items()}
        suspects = [suspect._asdict() for suspect in found.suspects]
        check = asdict(found) | {"precision": precision, "suspects": suspects}
    return {
        "model": pins.t5 and pins.t5.name,
        "encoder": pins.encoder and pins.encoder.name,
        "student": pins.student and pins.student.name,
        "fusion": saved.settings.fusion,
        "template": saved.prompt.template,
        "multi_label": task.multi_label,
        "threshold": saved.settings.threshold,
        "calibration": saved.calibration and asdict(saved.calibration),
        "classes": {name: counts[name] for name in task.classes},
        "shots": task.listed_shots(),
        "self_check": check,
    }
