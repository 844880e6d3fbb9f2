"""Picks the shots that speak for a prediction, and those that speak for its runner-up."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from fidicl_jax.predict.prediction import Prediction
from fidicl_jax.predict.task import FewShotTask

SHOWN_CHARACTERS = 200


def explained(
    prediction: Prediction, task: FewShotTask, weights: Float[np.ndarray, " shots"], count: int
) -> Prediction:
    """Returns the prediction with the `count` weightiest shots of each of the two."""
    order = np.argsort(-weights, kind="stable")

    def shots_of(labels: Sequence[str]) -> list[dict[str, Any]]:
        columns = [place for place in map(task.find, labels) if place is not None]
        has_label = np.asarray(task.label_table[:, columns].any(1))
        return [
            {
                "shot": task.numbers[index],
                "text": task.shots[index].text[:SHOWN_CHARACTERS],
                "label": task.shots[index].label or ", ".join(task.shots[index].labels),
                "weight": round(float(weights[index]), 4),
            }
            for index in order[has_label[order]][:count].tolist()
        ]

    runner_up = prediction.runner_up
    return prediction._replace(
        explanation=shots_of(prediction.leaders),
        runner_up_explanation=shots_of([runner_up] if runner_up else []),
    )
