"""Loads a sentence encoder that is stored in the layout of sentence-transformers."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tokenizers
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Float, Int
from pydantic import BaseModel, Field

from fidicl_jax.errors import InputError, quote
from fidicl_jax.model import runtime, sharding, weights
from fidicl_jax.model.bert import Bert, BertConfig
from fidicl_jax.model.config import ENCODER_TYPES, Activation
from fidicl_jax.model.files import CONFIG, CheckpointFiles, locate, read_json, reading
from fidicl_jax.model.tensors import list_tensors
from fidicl_jax.model.tokenizer import TOKENIZER_CONFIG, TOKENIZER_JSON, tidy

MODULES, _GENERAL = "modules.json", "config_sentence_transformers.json"
# By each pooling's name: its flag in the older files, and its function of a text's states.
_POOLINGS = {
    "cls": ("cls_token", lambda states: states[0]),
    "max": ("max_tokens", lambda states: states.max(0)),
    "mean": ("mean_tokens", lambda states: states.mean(0)),
    "mean_sqrt_len_tokens": (
        "mean_sqrt_len_tokens",
        lambda x: x.sum(0) / np.float32(len(x) ** 0.5),
    ),
}
# E5's model cards ask for this before any text that is classified, but their files do not say so.
_E5, _E5_PREFIX = (
    re.compile(r"(multilingual-)?e5-(small|base|large)(-v2|-unsupervised)?"),
    "query: ",
)
_CHARACTERS_A_TOKEN = 32  # more than any text averages, so a huge one need not be tokenised whole


class _Numbers(BaseModel):
    """`BertConfig`'s numbers, with transformers' keys. The bounds refuse a damaged file quickly."""

    vocab_size: int = Field(gt=0, le=2**24)
    d_model: int = Field(alias="hidden_size", gt=0, le=2**16)
    d_ff: int = Field(alias="intermediate_size", gt=0, le=2**20)
    num_heads: int = Field(alias="num_attention_heads", gt=0, le=2**12)
    encoder_layers: int = Field(alias="num_hidden_layers", gt=0, le=2**12)
    positions: int = Field(512, alias="max_position_embeddings", gt=4, le=2**20)
    token_types: int = Field(2, alias="type_vocab_size", ge=0, le=2**12)
    norm_epsilon: float = Field(1e-12, alias="layer_norm_eps", ge=0, lt=1)
    activation: Activation = Field("gelu", alias="hidden_act")


class EncoderTokenizer:
    """An encoder's tokenizer, with its prefix and its limit. No text can spell a control token."""

    def __init__(self, path: Path, prefix: str, limit: int, *, lower_case: bool) -> None:
        self.prefix, self.limit, self._lower_case = prefix, limit, lower_case
        self._tokenizer = tokenizer = tokenizers.Tokenizer.from_file(str(path))
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = True
        self.size, (self._first, self._last) = tokenizer.get_vocab_size(), tokenizer.encode("").ids
        unknown = getattr(tokenizer.model, "unk_token", None) or "<unk>"
        self.unknown: int = tokenizer.token_to_id(unknown) or 0
        added = tokenizer.get_added_tokens_decoder()
        # A Unigram vocabulary also holds these as ordinary pieces, which text could match.
        self._controls = {index for index, token in added.items() if token.special}
        self._prefix_size = len(self._ids(prefix))

    def encode(
        self, text: str, most: int | None = None, *, keep_tail: bool = False
    ) -> tuple[Int[np.ndarray, " tokens"], bool]:
        """Returns the ids to encode, with at most `most` of the text's, and whether it was cut."""
        room = self.room(most)
        if len(text) > 2 * (reach := room * _CHARACTERS_A_TOKEN):
            text = f"{text[:reach]} {text[-reach:]}"
        ids = self._ids(self.prefix + text)
        if is_cut := len(ids) > room:
            tail = (room - self._prefix_size) // 2 if keep_tail else 0
            ids = ids[: room - tail] + ids[len(ids) - tail :]
        return np.array([self._first, *ids, self._last], np.int32), is_cut

    def room(self, most: int | None) -> int:
        """Returns how many tokens may lie between the first and the last, the prefix included."""
        return min(self.limit - 2, self._prefix_size + (most or self.limit))

    def has_word(self, word: str) -> bool:
        """Whether the vocabulary holds the word as one token."""
        ids = self._ids(word)
        return len(ids) == 1 and ids[0] != self.unknown

    def unknown_share(self, text: str) -> float:
        """Returns the share of characters, spaces aside, that become the unknown token."""
        text = tidy(text[: self.limit * _CHARACTERS_A_TOKEN])
        found = self._tokenizer.encode(text, add_special_tokens=False)
        spans = zip(found.ids, found.offsets, strict=True)
        lost = sum(end - start for index, (start, end) in spans if index == self.unknown)
        return min(1.0, lost / max(1, len(text) - text.count(" ")))

    def _ids(self, text: str) -> list[int]:
        text = tidy(text.lower() if self._lower_case else text)
        ids = self._tokenizer.encode(text, add_special_tokens=False).ids
        return [self.unknown if index in self._controls else index for index in ids]


@dataclass(frozen=True)
class SentenceEncoder:
    """A loaded encoder. `fingerprint` is a hash of all that decides its vectors."""

    name: str
    model: Bert
    mesh: Mesh
    tokenizer: EncoderTokenizer
    poolings: Sequence[str]
    normalizes: bool
    fingerprint: str
    dtype_name: str
    files: Mapping[str, Path]  # that it was loaded from

    @property
    def width(self) -> int:
        return self.model.config.d_model * len(self.poolings)

    def pool(self, states: Float[np.ndarray, "tokens embed"]) -> Float[np.ndarray, " width"]:
        """Returns a text's vector, given its tokens' states."""
        vector = np.concatenate([_POOLINGS[name][1](states) for name in self.poolings])
        return vector / max(np.linalg.norm(vector), 1e-12) if self.normalizes else vector


def is_encoder(files: CheckpointFiles) -> bool:
    """Whether the model's architecture is one that `load_encoder` reads."""
    path = files.find(CONFIG)
    return path is not None and read_json(path).get("model_type") in ENCODER_TYPES


def load_encoder(
    name: str | Path, dtype: str = "float32", devices: Sequence[jax.Device] | None = None
) -> SentenceEncoder:
    """Loads an encoder from the Hub, a folder or a URL. It is small, so each device gets a copy.

    Raises:
        InputError: it cannot be found, is damaged, or has a part that is not supported.
    """
    runtime.check_not_forked()
    files = locate(name)
    config = _read_config(files)
    poolings, normalizes, pools_prefix = _read_modules(files)
    tokenizer, text_settings = _read_tokenizer(files, config)
    if tokenizer.prefix and not pools_prefix:
        raise InputError(f"{files.name} leaves its prompt out of pooling, which is not supported")
    model, mesh = nnx.eval_shape(lambda: Bert(config)), sharding.make_mesh(devices)
    # A model that was saved with a head has its own tensors under the architecture's name.
    stored = {
        re.sub(r"^(bert|mpnet|roberta)\.", "", key): tensor
        for key, tensor in list_tensors(files).items()
    }
    slots = list(model.slots())
    weights.check_tensors(files.name, slots, stored, allow_surplus=True)
    sample = weights.fill(slots, stored, runtime.resolve_dtype(dtype), mesh)
    rounded = dtype == runtime.INT8
    dtype_name = runtime.INT8 if rounded else model.dtype.name
    if rounded:
        model.quantize()
    described = repr((config.kind, config.activation, poolings, normalizes, text_settings))
    fingerprint = hashlib.sha256(described.encode() + sample).hexdigest()[:16]
    return SentenceEncoder(
        files.name,
        model,
        mesh,
        tokenizer,
        poolings,
        normalizes,
        fingerprint,
        dtype_name,
        files.found,
    )


def load_encoder_tokenizer(name: str) -> EncoderTokenizer:
    """Loads an encoder's tokenizer, without fetching its weights."""
    files = locate(name, cached=True)
    return _read_tokenizer(files, _read_config(files))[0]


def _optional(files: CheckpointFiles, name: str) -> dict[str, Any]:
    return read_json(path) if (path := files.find(name)) else {}


def _read_config(files: CheckpointFiles) -> BertConfig:
    if (path := files.find(CONFIG)) is None:
        raise files.lacks(CONFIG)
    saved = read_json(path)
    if (kind := saved.get("model_type")) not in ENCODER_TYPES:
        raise InputError(
            f"{files.name} has the architecture {quote(kind)}, and a sentence encoder must have "
            f"one of these: {', '.join(ENCODER_TYPES)}"
        )
    if (positions := saved.get("position_embedding_type", "absolute")) != "absolute":
        raise InputError(f"{files.name} has {quote(positions)} positions; only absolute ones work")
    with reading(path):
        numbers = _Numbers.model_validate(saved)
        if numbers.d_model % numbers.num_heads:
            raise ValueError("num_attention_heads does not divide hidden_size")
        first = 0 if kind == "bert" else int(saved.get("pad_token_id", 1)) + 1
    return BertConfig(
        **numbers.model_dump(),
        kind=kind,
        first_position=first,
        head_size=numbers.d_model // numbers.num_heads,
        decoder_layers=0,
        gated=False,
    )


def _read_modules(files: CheckpointFiles) -> tuple[list[str], bool, bool]:
    """Returns the poolings, whether vectors are normalised, and whether a prefix is pooled."""
    if (path := files.find(MODULES)) is None:
        raise InputError(
            f"{files.lacks(MODULES)}, which says how a sentence encoder pools its tokens; "
            "use a model that was saved by sentence-transformers"
        )
    with reading(path):
        listed = json.loads(path.read_bytes())
        kinds = [module["type"].rpartition(".")[2] for module in listed]
        if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
            raise InputError(
                f"{files.name} has the modules {quote(', '.join(kinds), 100)}; only a "
                "Transformer, a Pooling and an optional Normalize are supported"
            )
        settings = f"{Path(listed[1]['path']).name}/{CONFIG}"
    if (path := files.find(settings)) is None:
        raise files.lacks(settings)
    pooling, names = read_json(path), {flag: name for name, (flag, _) in _POOLINGS.items()}
    flags = [key.removeprefix("pooling_mode_") for key, on in pooling.items() if on is True]
    flagged = [flag for flag in flags if flag != "include_prompt"]
    flagged.sort(key=lambda flag: list(names).index(flag) if flag in names else -1)
    modes = pooling.get("pooling_mode") or [names.get(flag, flag) for flag in flagged] or "mean"
    modes = list(map(str, modes if isinstance(modes, list) else [modes]))
    if others := [mode for mode in modes if mode not in _POOLINGS]:
        raise InputError(
            f"{files.name} pools by {quote(others[0])}; these work: {', '.join(_POOLINGS)}"
        )
    return modes, kinds[-1] == "Normalize", bool(pooling.get("include_prompt", True))


def _read_tokenizer(files: CheckpointFiles, config: BertConfig) -> tuple[EncoderTokenizer, str]:
    """Returns the tokenizer, and a text that identifies it."""
    if (path := files.find(TOKENIZER_JSON)) is None:
        raise files.lacks(TOKENIZER_JSON)
    own, general = _optional(files, "sentence_bert_config.json"), _optional(files, _GENERAL)
    with reading(path):
        prefix = (general.get("prompts") or {}).get(general.get("default_prompt_name"), "")
        if not prefix and _E5.fullmatch(files.name.rpartition("/")[2]):
            prefix = _E5_PREFIX
        most = config.positions - config.first_position
        asked = own.get("max_seq_length") or _optional(files, TOKENIZER_CONFIG).get(
            "model_max_length"
        )
        limit, lower_case = int(min(asked or most, most)), bool(own.get("do_lower_case"))
        tokenizer = EncoderTokenizer(path, prefix, limit, lower_case=lower_case)
    if tokenizer.size > config.vocab_size:
        raise InputError(f"{files.name}: the tokenizer has more tokens than the model has")
    vocabulary = hashlib.sha256(path.read_bytes()).hexdigest()
    return tokenizer, repr((prefix, limit, lower_case, vocabulary))
