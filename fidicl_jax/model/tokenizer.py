"""T5's tokenizer, run by sentencepiece so that no text can spell a control token."""

import base64
import hashlib
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

from fidicl_jax.errors import InputError
from fidicl_jax.model.files import CheckpointFiles, read_json, reading, write_json

PAD = 0
EOS = 1

SPIECE, TOKENIZER_JSON, TOKENIZER_CONFIG = "spiece.model", "tokenizer.json", "tokenizer_config.json"
_SENTINELS = 100
_SENTINEL = re.compile(r"▁?<extra_id_\d+>")
_Piece = ModelProto.SentencePiece


class Tokenizer:
    """T5's tokenizer. `mark` is the id of `<extra_id_99>`, and `size` the number of ids."""

    def __init__(self, model: bytes) -> None:
        self.model = model
        proto = ModelProto.FromString(model)
        pieces = [piece.piece for piece in proto.pieces]
        if pieces[: EOS + 1] != ["<pad>", "</s>"]:
            raise ValueError("a T5 vocabulary starts with <pad> and </s>")
        # T5's sentinels follow the vocabulary. mT5's are in it, where text could match them.
        inside = {p.lstrip("▁"): i for i, p in enumerate(pieces) if _SENTINEL.fullmatch(p)}
        for index in inside.values():
            proto.pieces[index].type = _Piece.CONTROL
        after = {f"<extra_id_{_SENTINELS - 1 - n}>": len(pieces) + n for n in range(_SENTINELS)}
        sentinels = inside or after

        self._processor = SentencePieceProcessor(model_proto=proto.SerializeToString())
        self._names = {PAD: "<pad>", EOS: "</s>"} | {i: name for name, i in sentinels.items()}
        self._extra_ids = 0 if inside else _SENTINELS
        self.unk: int = self._processor.unk_id()
        self.mark = sentinels.get("<extra_id_99>", min(sentinels.values()))
        self.size = max(len(pieces), self.mark + 1)
        content = repr([(piece.piece, piece.score) for piece in proto.pieces]).encode()
        content += proto.normalizer_spec.precompiled_charsmap
        self.fingerprint = hashlib.sha256(content).hexdigest()[:16]

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (self.model,)

    @classmethod
    def from_folder(cls, folder: Path) -> "Tokenizer":
        return cls.from_files(CheckpointFiles(str(folder), folder))

    @classmethod
    def from_files(cls, files: CheckpointFiles) -> "Tokenizer":
        path = files.find(SPIECE, TOKENIZER_JSON)
        if path is None:
            raise files.lacks(f"tokenizer ({SPIECE} or {TOKENIZER_JSON})")
        with reading(path):
            return cls(path.read_bytes() if path.name == SPIECE else _rebuild(path))

    def save(self, folder: Path) -> None:
        (folder / SPIECE).write_bytes(self.model)
        settings = {"tokenizer_class": "T5Tokenizer", "extra_ids": self._extra_ids}
        write_json(folder / TOKENIZER_CONFIG, settings)
        # Without this, transformers needs protobuf and sentencepiece to convert the model.
        proto = ModelProto.FromString(self.model)
        if proto.trainer_spec.model_type == proto.trainer_spec.UNIGRAM:  # as every T5's is
            (folder / TOKENIZER_JSON).write_text(json.dumps(self._converted(proto)))

    def _converted(self, proto: ModelProto) -> dict[str, Any]:
        """Returns the tokenizer in the JSON format of Hugging Face's tokenizers."""
        vocab = [(piece.piece, piece.score) for piece in proto.pieces]
        vocab += [(self._names[index], 0.0) for index in range(len(vocab), max(self._names) + 1)]
        flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
        charsmap = base64.b64encode(proto.normalizer_spec.precompiled_charsmap).decode()
        spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}
        end = {"SpecialToken": {"id": "</s>", "type_id": 0}}
        first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
        return {
            "version": "1.0",
            "added_tokens": [
                {"id": index, "content": vocab[index][0], **flags, "special": True}
                for index in sorted([*self._names, self.unk])
            ],
            "normalizer": {"type": "Precompiled", "precompiled_charsmap": charsmap}
            if charsmap
            else None,
            "pre_tokenizer": {
                "type": "Sequence",
                "pretokenizers": [{"type": "WhitespaceSplit"}, spaces],
            },
            "post_processor": {
                "type": "TemplateProcessing",
                "single": [first, end],
                "pair": [first, end, second, end],
                "special_tokens": {"</s>": {"id": "</s>", "ids": [EOS], "tokens": ["</s>"]}},
            },
            "decoder": spaces,
            "model": {
                "type": "Unigram",
                "unk_id": self.unk,
                "vocab": vocab,
                "byte_fallback": proto.trainer_spec.byte_fallback,
            },
        }

    def encode(self, text: str) -> list[int]:
        """Returns the text's ids, without EOS. Any run of white space acts as one space."""
        return self._processor.encode(tidy(text))

    def decode(self, ids: Iterable[int]) -> str:
        """Returns text for display, in which control tokens show by name."""
        parts: list[str] = []
        run: list[int] = []
        for index in map(int, ids):
            if index in self._names or index == self.unk or not 0 <= index < len(self._processor):
                parts += [self._processor.decode(run), self._names.get(index, "<unk>")]
                run = []
            else:
                run.append(index)
        return " ".join(filter(None, [*parts, self._processor.decode(run)]))

    def starts_word(self, index: int) -> bool:
        return self._processor.id_to_piece(int(index)).startswith("▁")

    def unknown_share(self, text: str) -> float:
        """Returns the share of characters, spaces aside, that become `<unk>`."""
        # An unknown piece comes back as the characters it stands for.
        pieces = self._processor.encode(tidy(text), out_type=str)
        lost = sum(len(p) for p in pieces if self._processor.piece_to_id(p) == self.unk)
        return lost / max(1, sum(len(piece.replace("▁", "")) for piece in pieces))


def tidy(text: str) -> str:
    """Joins white space, and replaces any half of a surrogate pair, which tokenizers refuse."""
    return " ".join(text.split()).encode(errors="replace").decode()


def _rebuild(path: Path) -> bytes:
    """Rebuilds the sentencepiece model that a `tokenizer.json` was converted from."""
    saved = read_json(path)
    vocab = saved["model"]["vocab"]
    if saved["model"].get("type", "Unigram") != "Unigram":
        raise InputError(f"{path} is not a T5 tokenizer: it has no Unigram vocabulary")
    while vocab[-1][0].startswith("<extra_id_"):
        vocab.pop()

    proto = ModelProto()
    types = {"<pad>": _Piece.CONTROL, "</s>": _Piece.CONTROL, "<unk>": _Piece.UNKNOWN}
    byte_pieces = {f"<0x{byte:02X}>" for byte in range(256)}
    if byte_pieces <= {piece for piece, _ in vocab}:
        proto.trainer_spec.byte_fallback = True
        types |= dict.fromkeys(byte_pieces, _Piece.BYTE)
    for piece, score in vocab:
        proto.pieces.add(piece=piece, score=score, type=types.get(piece, _Piece.NORMAL))
    proto.normalizer_spec.precompiled_charsmap = _charsmap(saved.get("normalizer") or {})
    return proto.SerializeToString()


def _charsmap(normalizer: dict[str, Any]) -> bytes:
    steps = normalizer.get("normalizers", [normalizer])
    return b"".join(base64.b64decode(step.get("precompiled_charsmap") or "") for step in steps)
