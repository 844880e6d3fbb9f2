"""Frozen sentence encoders and SetFit, with their own defaults and scikit-learn's interface."""

import tempfile
from functools import cache
from typing import Any, Self

import numpy as np
from sklearn.linear_model import LogisticRegression

from fidicl_jax.predict.models import ENGLISH_ENCODER, MULTILINGUAL_ENCODER

MPNET = "sentence-transformers/all-mpnet-base-v2"
FROZEN = {"mpnet": MPNET, "minilm": ENGLISH_ENCODER, "multilingual": MULTILINGUAL_ENCODER}


@cache
def _encoder(name: str) -> Any:
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(name, device="cpu")


class Frozen:
    def __init__(self, name: str, *, remember: bool) -> None:
        self._encoder, self._remember = _encoder(name), remember
        self._known: dict[str, np.ndarray] = {}

    def fit(self, texts: list[str], labels: list[str]) -> Self:
        self._head = LogisticRegression().fit(self._embed(texts), labels)
        self.classes_ = self._head.classes_
        return self

    def predict_proba(self, texts: list[str]) -> np.ndarray:
        return self._head.predict_proba(self._embed(texts))

    def _embed(self, texts: list[str]) -> np.ndarray:
        new = [text for text in texts if not self._remember or text not in self._known]
        self._known |= dict(zip(new, self._encoder.encode(new), strict=True))
        return np.stack([self._known[text] for text in texts])


class SetFit:
    def __init__(self, steps: int) -> None:
        """With -1 steps, it keeps its own schedule: one epoch over all its pairs."""
        from setfit import SetFitModel

        self._model = SetFitModel(
            model_body=_encoder.__wrapped__(MPNET), model_head=LogisticRegression()
        )
        self._steps = steps

    def fit(self, texts: list[str], labels: list[str]) -> Self:
        from datasets import Dataset
        from setfit import Trainer, TrainingArguments

        self.classes_, numbers = np.unique(labels, return_inverse=True)
        with tempfile.TemporaryDirectory() as scratch:
            quiet = {"save_strategy": "no", "report_to": "none", "show_progress_bar": False}
            arguments = TrainingArguments(output_dir=scratch, max_steps=self._steps, **quiet)
            rows = Dataset.from_dict({"text": texts, "label": numbers})
            Trainer(model=self._model, args=arguments, train_dataset=rows).train()
        return self

    def predict_proba(self, texts: list[str]) -> np.ndarray:
        return self._model.predict_proba(texts, as_numpy=True)
