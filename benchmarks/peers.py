"""Other ways to score queries: FiD in transformers, and zero-shot in CTranslate2.

Run as a program, it loads the model and scores the queries of a JSON file, for `benchmarks.start`.
"""

import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from tests.oracle import EOS, IN, MARK, OUT, Oracle

_RECIPE_ROWS, _TUNED_QUERIES = 32, 8


def _pad(rows: Sequence[list[int]]) -> torch.Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True)


class Transformers:
    """With no shots, it is zero-shot."""

    def __init__(
        self,
        model: str,
        shots: Sequence[Sequence[str]],
        choices: Sequence[str],
        dtype: str = "float32",
    ) -> None:
        torch.set_grad_enabled(False)
        oracle = Oracle(model)
        self._t5, ids = oracle.model.to(getattr(torch, dtype)), oracle.ids
        self._input = (lambda x: MARK + ids(x)[:256]) if shots else (lambda x: ids(x)[:1024])
        self._labels = [ids(choice) + EOS for choice in choices]
        laid = [IN + ids(x)[:256] + OUT + ids(y)[:63] + EOS for x, y in shots]
        # Without the shots' padding, which is the faster reading of the recipe.
        self._cached = (
            oracle.encode(*laid)
            if shots
            else torch.zeros(1, 0, self._t5.config.d_model, dtype=self._t5.dtype)
        )

    def recipe(self, queries: Sequence[str]) -> np.ndarray:
        """The paper's: each (query, choice) pair is a row, in file order."""
        rows = [(self._input(query), label) for query in queries for label in self._labels]
        scores = []
        for start in range(0, len(rows), _RECIPE_ROWS):
            inputs, labels = map(_pad, zip(*rows[start : start + _RECIPE_ROWS], strict=True))
            scores.append(self._decode(self._encode(inputs), inputs != 0, labels))
        return torch.cat(scores).reshape(len(queries), -1).numpy()

    def tuned(self, queries: Sequence[str]) -> np.ndarray:
        """Sorted by length, with each query encoded once."""
        rows, count = [self._input(query) for query in queries], len(self._labels)
        order, scores = np.argsort([len(row) for row in rows]), np.zeros((len(rows), count))
        for start in range(0, len(rows), _TUNED_QUERIES):
            places = order[start : start + _TUNED_QUERIES]
            inputs = _pad([rows[place] for place in places])
            states, real = (
                x.repeat_interleave(count, 0) for x in (self._encode(inputs), inputs != 0)
            )
            scores[places] = (
                self._decode(states, real, _pad(self._labels * len(places)))
                .reshape(-1, count)
                .numpy()
            )
        return scores

    def _encode(self, inputs: torch.Tensor) -> torch.Tensor:
        return self._t5.encoder(inputs, attention_mask=inputs != 0).last_hidden_state

    def _decode(
        self, states: torch.Tensor, real: torch.Tensor, labels: torch.Tensor
    ) -> torch.Tensor:
        cached = self._cached.expand(len(states), -1, -1)
        memory = torch.cat([cached, states], 1)
        mask = torch.cat([torch.ones(cached.shape[:2], dtype=torch.bool), real], 1)
        out = self._t5(
            encoder_outputs=(memory,), attention_mask=mask, labels=labels, use_cache=False
        )
        log_probs = out.logits.float().log_softmax(-1).gather(-1, labels[..., None])[..., 0]
        return (log_probs * (labels != 0)).sum(1)


class CTranslate2:
    """In int8. It scores pairs, and cannot be given encoder states, so it has no FiD."""

    def __init__(self, model: str, choices: Sequence[str], threads: int) -> None:
        import ctranslate2
        from transformers import AutoTokenizer

        with tempfile.TemporaryDirectory() as folder:
            converter = ctranslate2.converters.TransformersConverter(model)
            converter.convert(folder, quantization="int8", force=True)
            self._model = ctranslate2.Translator(folder, compute_type="int8", intra_threads=threads)
        self._tokens = AutoTokenizer.from_pretrained(model).tokenize
        self._labels = [self._tokens(choice) for choice in choices]  # it adds EOS

    def __call__(self, queries: Sequence[str]) -> np.ndarray:
        inputs = [row for query in queries for row in [self._tokens(query)] * len(self._labels)]
        results = self._model.score_batch(inputs, self._labels * len(queries), max_batch_size=16)
        return np.reshape([sum(one.log_probs) for one in results], (len(queries), -1))


if __name__ == "__main__":
    job = json.loads(Path(sys.argv[1]).read_text())
    print(Transformers(job["model"], job["shots"], job["choices"]).tuned(job["queries"]))
