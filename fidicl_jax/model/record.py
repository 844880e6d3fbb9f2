"""What the weights cannot say: how a checkpoint was trained to be used."""

import re
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from fidicl_jax.errors import InputError, unknown, warn
from fidicl_jax.io.checked import Checked, Count
from fidicl_jax.io.versioned import check_version
from fidicl_jax.model.files import CONFIG, CheckpointFiles, is_causal, read_json, write_json

RECORD = "fidicl.json"
FORMAT_VERSION = 2  # which adds `system`. A record without one is written as version 1.
LAYOUTS, CAUSAL_LAYOUTS = ("paper", "t5"), ("space", "newline")
ENSEMBLE_RULES = ("mean-log-prob", "sum-prob")
_NAME_OR_PATH = "_name_or_path"  # in config.json: the model that transformers loaded, before saving

_PUBLISHED = re.compile(r"(concat|fid|ensemble)-icl-(t5-lm-(base|large|xl)|t0-(base|large|3b))")
_LM_ADAPTED_OR_T0 = re.compile(r"lm[-_]adapt|(^|[-_])t0p{0,2}($|[-_])")


@dataclass(frozen=True, kw_only=True)
class Record(Checked):
    """How a checkpoint was trained to be used, as saved in `fidicl.json`.

    Attributes:
        fusion: its fusion method, or None if it was not trained for any.
        layout: how queries are marked: "paper" or "t5". For a decoder-only model, what
            precedes an answer: "space" or "newline".
        ensemble_rule: how an ensemble's passes are combined: "mean-log-prob" or "sum-prob".
        length_normalize: whether a choice's score is the mean over its tokens, and not the sum.
        system: describes any experts or heads whose parameters lie beside the T5's.
    """

    fusion: str | None = None
    layout: str = "t5"
    ensemble_rule: str = "mean-log-prob"
    length_normalize: bool = False
    system: dict[str, Any] | None = None
    # Whether `_name_or_path` alone told all this. It is never saved.
    is_inferred: bool = field(default=False, compare=False, repr=False)
    # How many groups fid makes of a decoder-only model's shots. It is never saved either.
    windows: Count | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        if self.layout not in LAYOUTS + CAUSAL_LAYOUTS:
            raise unknown("layout", str(self.layout), LAYOUTS + CAUSAL_LAYOUTS)
        if self.ensemble_rule not in ENSEMBLE_RULES:
            raise unknown("ensemble rule", str(self.ensemble_rule), ENSEMBLE_RULES)
        super().__post_init__()

    @classmethod
    def from_files(cls, files: CheckpointFiles) -> "Record":
        """Reads a checkpoint's record, or infers one from the model's name."""
        if is_causal(files):
            return cls(layout=CAUSAL_LAYOUTS[0])
        path = files.find(RECORD)
        if path is None:
            if (named := cls.from_name(files.name)) != cls():
                return named
            config = files.find(CONFIG)
            earlier = str(read_json(config).get(_NAME_OR_PATH)) if config else ""
            record = cls.from_name(earlier.replace("\\", "/"))
            return replace(record, is_inferred=record != cls())
        saved = read_json(path)
        check_version(saved.pop("format_version", None), FORMAT_VERSION, path)
        try:
            known = [setting.name for setting in fields(cls) if setting.compare]
            if surplus := saved.keys() - known:
                raise unknown("setting", min(surplus), known)
            return cls(**saved)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

    @classmethod
    def from_name(cls, name: str) -> "Record":
        """Infers a record from the last part of a Hub name or path, or a cached snapshot's."""
        path = Path(name.lower())
        model = path.name
        if path.parent.name == "snapshots" and path.parent.parent.name.startswith("models--"):
            model = path.parent.parent.name.rpartition("--")[2]
        if published := _PUBLISHED.fullmatch(model):
            return cls(fusion=published[1], layout="paper")
        return cls(layout="paper" if _LM_ADAPTED_OR_T0.search(model) else "t5")

    def continuing(self, folder: object, layout: str | None) -> "Record":
        """Returns the record with which to go on in a folder whose work so far is in `layout`.

        Version 0.1.0 did not read `_name_or_path`, so it may have chosen another layout.
        """
        if not (self.is_inferred and layout == "t5"):
            return self
        warn(
            f"{folder} was begun in the t5 layout, and keeps it; the model's {_NAME_OR_PATH} "
            "calls for the paper layout, which a new folder would get"
        )
        return Record()

    def save(self, folder: Path) -> None:
        content = {"format_version": FORMAT_VERSION if self.system else 1, **asdict(self)}
        del content["is_inferred"], content["windows"]
        if not self.system:
            del content["system"]
        write_json(folder / RECORD, content)
