"""What a run starts from, as far as that can be known without fetching weights."""

import logging
from dataclasses import dataclass

from fidicl_jax.errors import InputError, warn
from fidicl_jax.model.config import T5Config
from fidicl_jax.model.files import is_causal, locate
from fidicl_jax.model.hf_config import read_config
from fidicl_jax.model.record import Record
from fidicl_jax.model.tokenizer import Tokenizer
from fidicl_jax.training import summary
from fidicl_jax.training.config import RunConfig

log = logging.getLogger(__name__)

_SIZES = (
    "vocab_size",
    "d_model",
    "d_ff",
    "num_heads",
    "head_size",
    "encoder_layers",
    "decoder_layers",
)


@dataclass(frozen=True)
class Origin:
    """The shape, tokenizer and token layout of the model that a run starts from."""

    shape: T5Config
    tokenizer: Tokenizer
    layout: str

    @classmethod
    def of(cls, run: RunConfig) -> "Origin":
        """Reads it, and checks the method's hooks against its width."""
        origin = cls._read(run)
        run.episodes.method.check(origin.shape.d_model, run.episodes.shots)
        return origin

    @classmethod
    def _read(cls, run: RunConfig) -> "Origin":
        model, layout = run.model, run.episodes.layout
        if model.pretrained is not None:
            files = locate(model.pretrained, cached=True)
            if files.on_hub:
                log.info("Using commit %s of %s.", files.folder.name[:12], files.name)
            shape = read_config(files)[0]
            if model.shape and any(getattr(shape, n) != getattr(model.shape, n) for n in _SIZES):
                warn(f"{files.name} is not of Model.shape, and keeps its own")
            tokenizer = Tokenizer.from_files(files)
            return cls(shape, tokenizer, layout or _layout(Record.from_files(files), run))
        assert model.shape
        if is_causal(files := locate(model.tokenizer, cached=True)):
            raise InputError(f"Model.tokenizer must be a T5's, and {files.name} is decoder-only")
        tokenizer = Tokenizer.from_files(files)
        if bad := [name for name in _SIZES if getattr(model.shape, name) < 1]:
            raise InputError(f"T5Config.{bad[0]} must be 1 or more")
        if model.shape.vocab_size < tokenizer.size:
            raise InputError(
                f"T5Config.vocab_size must be {tokenizer.size} or more for this tokenizer"
            )
        return cls(model.shape, tokenizer, layout or "paper")


def _layout(record: Record, run: RunConfig) -> str:
    """Returns the record's layout, unless that is a guess and the run began in another."""
    if record.is_inferred and (folder := run.training.workdir):
        begun = summary.read(summary.work_folder(folder))
        same = {"Model.pretrained": run.model.pretrained, "Episodes.layout": None}
        if same.items() <= begun.get("settings", {}).items():
            return record.continuing(folder, begun.get("layout", "t5")).layout
    return record.layout
