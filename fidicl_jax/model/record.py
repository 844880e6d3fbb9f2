"""What the weights cannot say: how a checkpoint was trained to be used."""

import re
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from fidicl_jax.errors import InputError, quote, unknown
from fidicl_jax.model.files import Files, read_json, write_json

RECORD = "fidicl.json"
FORMAT_VERSION = 2  # which adds `system`. A record without one is written as version 1.
LAYOUTS = ("paper", "t5")
ENSEMBLE_RULES = ("mean-log-prob", "sum-prob")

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
            return cls.from_name(files.name)
        saved = read_json(path)
        version = saved.pop("format_version", None)
        try:
            if isinstance(version, int) and version > FORMAT_VERSION:
                raise InputError(f"format {version} needs a newer fidicl-jax")
            if version not in (1, FORMAT_VERSION):
                raise InputError(
                    f"format_version must be 1 or {FORMAT_VERSION}, not {quote(version)}"
                )
            known = [field.name for field in fields(cls)]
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

    def save(self, folder: Path) -> None:
        content = {"format_version": FORMAT_VERSION if self.system else 1, **asdict(self)}
        if not self.system:
            del content["system"]
        write_json(folder / RECORD, content)
