"""The models behind a classifier: which to load for a task, and how to find them again."""

import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from fidicl_jax.errors import InputError, warn
from fidicl_jax.fusion.methods import AUTO, READOUT
from fidicl_jax.learners.readout.features import EncoderSource, OwnVectors, VectorSource
from fidicl_jax.model.checkpoint import Checkpoint, load_tokenizer
from fidicl_jax.model.files import locate
from fidicl_jax.model.hardware import Hardware
from fidicl_jax.model.loading import DEFAULT_MODEL, open_model
from fidicl_jax.model.sentence_encoder import (
    EncoderTokenizer,
    SentenceEncoder,
    is_encoder,
    load_encoder,
    load_encoder_tokenizer,
)
from fidicl_jax.model.tokenizer import Tokenizer
from fidicl_jax.predict.task import FewShotTask

log = logging.getLogger(__name__)

NONE = "none"
ENGLISH_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"

_UNREADABLE = 0.5  # the mean share of a shot's characters that a tokenizer may lose
_MUCH_WORSE = 0.1  # a T5 that loses so much more than the encoder does only adds noise
# A text is taken as not English if the English vocabulary lacks this share of its words, and the
# shots need the multilingual encoder if this share of them is such.
_FOREIGN_WORDS, _FOREIGN_SHOTS = 0.4, 0.2
_NOT_PROSE = re.compile(r"\S*[@#/_]\S*")  # handles, hashtags, addresses and identifiers
_WORD = re.compile(r"[^\W\d_]{3,}|[^\W\d_\x00-\u024f]+")
_JUDGED_SHOTS, _JUDGED_CHARACTERS = 500, 1000

Model = str | Path | Checkpoint


class Pin(NamedTuple):
    """A model as a saved classifier records it."""

    name: str
    fingerprint: str


class Pins(NamedTuple):
    t5: Pin | None
    encoder: Pin | None = None
    student: Pin | None = None

    @property
    def name(self) -> str:
        """The name that `--model` would take."""
        main = self.t5 or self.encoder
        return main.name if main else NONE


class Models(NamedTuple):
    """Loaded models. A classifier on users' own vectors may have none."""

    t5: Checkpoint | None
    encoder: SentenceEncoder | None = None  # whose vectors the readout reads
    student: SentenceEncoder | None = None  # whose vectors a student reads; the same, if both do

    @property
    def pins(self) -> Pins:
        return Pins(*(Pin(one.name, one.fingerprint) if one else None for one in self))

    @property
    def dtype_name(self) -> str:
        if self.t5:
            return self.t5.model.dtype_name
        return self.encoder.dtype_name if self.encoder else "float32"

    def sources(self, own_width: int) -> list[VectorSource]:
        """Returns the readout's sources besides the T5, given the width of the user's vectors."""
        encoded: list[VectorSource] = [EncoderSource(self.encoder)] if self.encoder else []
        return encoded + ([OwnVectors(own_width)] if own_width else [])


@dataclass
class ModelLoader:
    """Loads models by name. It keeps the last of each kind, so that a new fit need not load it."""

    hardware: Hardware | None = None
    _kept: dict[str, tuple[tuple[Any, str], Any]] = field(default_factory=dict)

    def copy(self) -> "ModelLoader":
        """Returns a loader that starts with the same models, which nothing changes."""
        return replace(self, _kept=dict(self._kept))

    def loaded_name(self, model: Model) -> str | None:
        """Returns the Hub name or absolute folder that `model` was loaded from, if it was."""
        return next((one.name for (name, _), one in self._kept.values() if name == model), None)

    def load(self, model: Model, dtype: str) -> None:
        """Loads the model, of either kind, before it is needed."""
        if self._is_t5(model):
            self.t5(model, dtype)
        elif model != NONE:
            self.encoder(str(model), dtype)

    def t5(self, model: Model, dtype: str) -> Checkpoint:
        if isinstance(model, Checkpoint):
            return model
        return self._load("t5", model, dtype, lambda: open_model(str(model), dtype, self.hardware))

    def encoder(self, name: str | Path, dtype: str) -> SentenceEncoder:
        return self._load("encoder", name, dtype, lambda: load_encoder(str(name), dtype))

    def for_task(
        self,
        task: FewShotTask,
        model: Model,
        encoder: str | Path,
        dtype: str,
        fusion: str,
        *,
        kind: str = "shots",
    ) -> Models:
        """Loads the models to fit `task` with, given the user's `--model` and `--encoder`.

        `kind` is what messages call the task's shots.

        Raises:
            InputError: the arguments do not go together, or no model can read the shots.
        """
        has_t5, is_named = self._is_t5(model), encoder not in (AUTO, NONE)
        if not has_t5 and model != NONE:
            if is_named and encoder != model:
                raise InputError(f"{model} is a sentence encoder itself; name only one encoder")
            encoder, is_named = str(model), True
        is_readout = bool(fusion in (AUTO, READOUT) and task.shots and task.shots_share_classes)
        if (is_named or task.vector_width) and not is_readout:
            raise InputError(
                "a sentence encoder or an embedding column needs the readout, and so shots that "
                "share their classes" + ("" if fusion in (AUTO, READOUT) else f", not {fusion}")
            )
        if not (has_t5 or is_named or task.vector_width):
            raise InputError(f"with the model {NONE}, name an encoder or an embedding column")
        texts = _texts(task)
        if task.vector_width and not texts:
            log.info("The %s have no text, so the readout goes by their vectors alone.", kind)
            return Models(None)

        dtype = model.model.dtype_name if isinstance(model, Checkpoint) else dtype
        name = model.name if isinstance(model, Checkpoint) else model
        found = self.encoder(encoder, dtype) if is_named else None
        if name == DEFAULT_MODEL and encoder == AUTO and is_readout and not task.vector_width:
            try:
                found = self.choose_encoder(task, dtype, kind)
            except InputError as error:
                warn(f"going on with the T5 alone, without a sentence encoder: {error}")
        if found and _lost(found.tokenizer, texts) > _UNREADABLE:
            warn(f"{found.name} cannot read most of the {kind}' characters, and is left out")
            found = None
        lost = _lost(self._t5_tokenizer(model, dtype), texts) if has_t5 else 1
        is_outdone = found and lost > _lost(found.tokenizer, texts) + _MUCH_WORSE
        if lost <= _UNREADABLE and not is_outdone:
            return Models(self.t5(model, dtype), found)
        if not (found or task.vector_width):
            raise InputError(
                f"{name if name != NONE else encoder} cannot read most of the {kind}' characters, "
                "so its answers would be guesses; use a model that knows their script, such as "
                f"{MULTILINGUAL_ENCODER}, which needs a download"
            )
        if has_t5:
            log.info(
                "%s cannot read %.0f%% of the %s' characters, so it is not run.",
                name,
                100 * lost,
                kind,
            )
        return Models(None, found)

    def choose_encoder(self, task: FewShotTask, dtype: str, kind: str = "shots") -> SentenceEncoder:
        """Loads the default encoder that suits the language of the shots, and says why."""
        texts = _texts(task)
        try:
            english = load_encoder_tokenizer(ENGLISH_ENCODER)
        except InputError as error:
            # The other encoder reads English too, and may be cached.
            try:
                found, why = self.encoder(MULTILINGUAL_ENCODER, dtype), "the only one at hand"
            except InputError:
                raise error from None
        else:
            foreign = sum(_is_foreign(english, text) for text in texts)
            if foreign > _FOREIGN_SHOTS * len(texts):
                found = self.encoder(MULTILINGUAL_ENCODER, dtype)
                why = f"{foreign / len(texts):.0%} of the {kind} do not look like English"
            else:
                found, why = self.encoder(ENGLISH_ENCODER, dtype), f"the {kind} look like English"
        log.info("Using the sentence encoder %s: %s.", found.name, why)
        return found

    def for_student(
        self, models: Models, task: FewShotTask, encoder: str | Path
    ) -> SentenceEncoder | None:
        """Returns the encoder for a student, or None if it can use the user's own vectors."""
        if models.encoder or task.vector_width:
            return models.encoder
        if encoder == NONE:
            raise InputError("--fast needs a sentence encoder, and --encoder is none")
        if encoder == AUTO:
            return self.choose_encoder(task, models.dtype_name)
        return self.encoder(encoder, models.dtype_name)

    def restore(
        self, pins: Pins, dtype: str, model: Model | None = None, encoder: str | Path = AUTO
    ) -> Models:
        """Loads a saved classifier's models. `model` and `encoder` say where they have moved to.

        Raises:
            InputError: a model has other weights, or one is named that the classifier lacks.
        """
        moved = None if encoder in (AUTO, NONE) else encoder
        if not pins.t5 and model not in (None, NONE):
            moved = moved or (model.name if isinstance(model, Checkpoint) else model)
        sentence_pin = pins.encoder or pins.student
        if (moved and not sentence_pin) or (encoder == NONE and pins.encoder):
            raise InputError("--encoder cannot change a saved classifier; fit it again")
        t5 = pins.t5 and _checked(self.t5(model or pins.t5.name, dtype), pins.t5)
        dtype = t5.model.dtype_name if t5 else dtype
        found = sentence_pin and _checked(
            self.encoder(moved or sentence_pin.name, dtype), sentence_pin
        )
        return Models(t5, pins.encoder and found, pins.student and found)

    def _is_t5(self, model: Model) -> bool:
        if isinstance(model, Checkpoint) or model == DEFAULT_MODEL or self._holds("t5", model):
            return True
        return not (
            model == NONE or self._holds("encoder", model) or is_encoder(locate(str(model)))
        )

    def _t5_tokenizer(self, model: Model, dtype: str) -> Tokenizer:
        """It comes before the weights, which a T5 that cannot read the shots need not download."""
        if isinstance(model, Checkpoint) or self._holds("t5", model):
            return self.t5(model, dtype).tokenizer
        return load_tokenizer(str(model))

    def _holds(self, kind: str, name: Model) -> bool:
        return kind in self._kept and self._kept[kind][0][0] == name

    def _load(self, kind: str, name: str | Path, dtype: str, load: Callable[[], Any]) -> Any:
        if kind not in self._kept or self._kept[kind][0] != (name, dtype):
            self._kept[kind] = (name, dtype), load()
        return self._kept[kind][1]


def _checked(model: Any, pin: Pin) -> Any:
    if model.fingerprint != pin.fingerprint:
        raise InputError(
            f"{model.name} is not the model that this classifier was fitted with "
            f"({pin.name}, as it was then); name that one, or fit again"
        )
    return model


def _texts(task: FewShotTask) -> list[str]:
    """Returns the starts of a sample of the shots' texts, without the empty ones."""
    shots = task.shots[:: 1 + len(task.shots) // _JUDGED_SHOTS]
    joined = (" ".join(map(str, shot.fields.values())).strip() for shot in shots)
    return [text[:_JUDGED_CHARACTERS] for text in joined if text]


def _lost(tokenizer: Tokenizer | EncoderTokenizer, texts: Sequence[str]) -> float:
    """Returns the mean share of a text's characters that the tokenizer does not know."""
    return fmean(map(tokenizer.unknown_share, texts)) if texts else 0.0


def _is_foreign(english: EncoderTokenizer, text: str) -> bool:
    """Goes by the vocabulary, and not the language's name, since that is what limits an encoder."""
    words = _WORD.findall(_NOT_PROSE.sub(" ", text))
    lacking = sum(not (max(word) <= "\u024f" and english.has_word(word)) for word in words)
    return lacking > _FOREIGN_WORDS * len(words)
