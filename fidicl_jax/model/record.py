"""What the weights cannot say: how a checkpoint was trained to be used."""

import re
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from fidicl_jax.errors import InputError, quote, unknown, warn
from fidicl_jax.io.versioned import check_version
from fidicl_jax.model.files import CONFIG, Files, read_json, write_json

RECORD = "fidicl.json"
FORMAT_VERSION = 2  # which adds `system`. A record without one is written as version 1.
LAYOUTS = ("paper", "t5")
ENSEMBLE_RULES = ("mean-log-prob", "sum-prob")
_NAME_OR_PATH = "_name_or_path"  # in config.json: the model that transformers loaded, before saving

_PUBLISHED = re.compile(r"(concat|fid|ensemble)-icl-(t5-lm-(base|large|xl)|t0-(base|large|3b))")
_LM_ADAPTED_OR_T0 = re.compile(r"lm[-_]adapt|(^|[-_])t0p{0,2}($|[-_])")


@dataclass(frozen=True, kw_only=True)
class Record:
    """`fusion` is None for a checkpoint that was not trained for any fusion method.

    `system` describes the experts or heads whose parameters lie beside the T5's.
    """

    fusion: str | None = None
    layout: str = "t5"
    ensemble_rule: str = "mean-log-prob"
    length_normalize: bool = False
    system: dict[str, Any] | None = None
    # Whether `_name_or_path` alone told all this. It is never saved.
    is_inferred: bool = field(default=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.fusion, str | None):
            raise InputError(f"fusion must be a method's name, not {quote(self.fusion)}")
        if not isinstance(self.system, dict | None):
            raise InputError(f"system must be an object, not {quote(self.system)}")
        if self.layout not in LAYOUTS:
            raise unknown("layout", str(self.layout), LAYOUTS)
        if self.ensemble_rule not in ENSEMBLE_RULES:
            raise unknown("ensemble rule", str(self.ensemble_rule), ENSEMBLE_RULES)
        if not isinstance(self.length_normalize, bool):
            found = quote(self.length_normalize)
            raise InputError(f"length_normalize must be true or false, not {found}")

    @classmethod
    def from_files(cls, files: Files) -> "Record":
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
            known = [one.name for one in fields(cls) if one.compare]
            if surplus := saved.keys() - known:
                raise unknown("setting", min(surplus), known)
            return cls(**saved)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

    @classmethod
    def from_name(cls, name: str) -> "Record":
        """Goes by the last part of a Hub name or a path, or by the model of a cached snapshot."""
        path = Path(name.lower())
        model = path.name
        if path.parent.name == "snapshots" and path.parent.parent.name.startswith("models--"):
            model = path.parent.parent.name.rpartition("--")[2]
        if published := _PUBLISHED.fullmatch(model):
            return cls(fusion=published[1], layout="paper")
        return cls(layout="paper" if _LM_ADAPTED_OR_T0.search(model) else "t5")

    def continuing(self, folder: object, layout: str | None) -> "Record":
        """For a folder whose work is in `layout`. Version 0.1.0 did not read `_name_or_path`."""
        if not (self.is_inferred and layout == "t5"):
            return self
        warn(
            f"{folder} was begun in the t5 layout, and keeps it; the model's {_NAME_OR_PATH} "
            "calls for the paper layout, which a new folder would get"
        )
        return Record()

    def save(self, folder: Path) -> None:
        content = {"format_version": FORMAT_VERSION if self.system else 1, **asdict(self)}
        del content["is_inferred"]
        if not self.system:
            del content["system"]
        write_json(folder / RECORD, content)
