"""A decoder-only model's tokenizer. No text can spell a control token."""

import hashlib
from collections.abc import Iterable
from typing import Any

import tokenizers

from fidicl_jax.errors import InputError
from fidicl_jax.model.causal_config import read_causal_config
from fidicl_jax.model.files import CONFIG, CheckpointFiles, is_causal, read_json, reading
from fidicl_jax.model.tokenizer import TOKENIZER_JSON, Tokenizer


class CausalTokenizer(Tokenizer):
    """Unlike T5's, it keeps white space and knows every character.

    Attributes:
        first: the model's beginning-of-text token.
        start: what the tokenizer itself would put before a text, which may be nothing.
        context: the most positions that the model reads.
    """

    def __init__(self, model: bytes, first: int, context: int) -> None:
        self.model, self.first, self.context = model, first, context
        self._tokenizer = tokenizer = tokenizers.Tokenizer.from_buffer(model)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = True
        self.size, self.unk = tokenizer.get_vocab_size(), -1
        self.start = (first,) if tokenizer.encode("a").ids[0] == first else ()
        self.fingerprint = hashlib.sha256(model).hexdigest()[:16]

    def __reduce__(self) -> tuple[Any, ...]:
        return CausalTokenizer, (self.model, self.first, self.context)

    @classmethod
    def from_files(cls, files: CheckpointFiles) -> "CausalTokenizer":
        config, path, settings = (
            read_causal_config(files),
            files.find(TOKENIZER_JSON),
            files.find(CONFIG),
        )
        if path is None or settings is None:
            raise files.lacks(f"tokenizer ({TOKENIZER_JSON})")
        first = read_json(settings).get("bos_token_id")
        if not (isinstance(first, int) and 0 <= first < config.vocab_size):
            raise InputError(f"{settings} names no token of its vocabulary as bos_token_id")
        with reading(path):
            return cls(path.read_bytes(), first, config.context)

    def encode(self, text: str) -> list[int]:
        whole = text.encode(errors="replace").decode()  # it refuses half of a surrogate pair
        return self._tokenizer.encode(whole, add_special_tokens=False).ids

    def decode(self, ids: Iterable[int]) -> str:
        return self._tokenizer.decode([*map(int, ids)], skip_special_tokens=False)

    def following(self, gap: str, text: str) -> list[int]:
        """Returns the ids of `gap` and `text` as they are after a word, with no space added."""
        word = self.encode("a")
        found = self.encode(f"a{gap}{text}")
        return found[len(word) :] if found[: len(word)] == word else self.encode(gap + text)

    def unknown_share(self, text: str) -> float:
        return 0.0


def tokenizer_of(files: CheckpointFiles) -> Tokenizer:
    """Loads the tokenizer of either kind of model. It does not import JAX."""
    return (CausalTokenizer if is_causal(files) else Tokenizer).from_files(files)
