"""Lets the benchmark run from a clone, on a machine image where nothing can be installed."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from unittest.mock import MagicMock

# The package imports these for annotations, downloads, text and users' files. No part calls them.
UNUSED = (
    "bs4", "filelock", "huggingface_hub", "jaxtyping", "platformdirs", "pyarrow", "pydantic",
    "python_calamine", "safetensors", "sentencepiece", "tokenizers", "xlrd",
)  # fmt: skip


class _Placeholders(MetaPathFinder, Loader):
    def __init__(self) -> None:
        self.missing = {name for name in UNUSED if find_spec(name) is None}

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        known = name.partition(".")[0] in self.missing
        return ModuleSpec(name, self, is_package=True) if known else None

    def create_module(self, spec: ModuleSpec) -> MagicMock:
        return MagicMock(name=spec.name)

    def exec_module(self, module: object) -> None:
        pass


def allow_missing_packages() -> None:
    """Imports the parts with placeholders for them, which later imports do not see."""
    import_module("flax.nnx")
    finder = _Placeholders()

    def forget() -> None:
        for name in [name for name in sys.modules if finder.find_spec(name)]:
            del sys.modules[name]

    forget()
    sys.meta_path.insert(0, finder)
    import_module(f"{__package__}.parts")
    sys.meta_path.remove(finder)
    forget()
