"""A learner of one's own: it picks the choice whose shots use words most like the query's.

fidicl evaluate --module examples/prototypes.py --fusion prototypes --output results
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from fidicl_jax import add_learner

SHARPNESS = 10.0  # turns cosines into logits


class Prototypes:
    """Made once for a model. Called with shots, it returns a function that scores queries."""

    def __init__(self, checkpoint: Any) -> None:
        self.embeddings = np.asarray(checkpoint.model.embedding[...], np.float32)

    def __call__(self, shots: Sequence[Any]) -> Any:
        prototypes = {
            target: np.mean([self.vector(shot) for shot in shots if shot.target == target], 0)
            for target in {shot.target for shot in shots}
        }

        def score(queries: Iterable[Any]) -> Iterator[list[float]]:
            for query in queries:
                vector = self.vector(query)
                unseen = np.zeros_like(vector)  # for a choice that is no shot's answer
                yield [SHARPNESS * prototypes.get(c, unseen) @ vector for c in query.choices]

        return score

    def vector(self, example: Any) -> np.ndarray:
        """Returns the direction of the summed embeddings of the example's text."""
        start, end = example.span or (0, len(example.input))
        total = self.embeddings[example.input[start:end]].sum(0)
        return total / (np.linalg.norm(total) + 1e-6)


add_learner("prototypes", Prototypes)
