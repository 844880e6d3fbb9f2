"""FiD-ICL in JAX and Flax. The names exported here are the public Python interface."""

import importlib
from typing import Any

from fidicl_jax.errors import FidiclWarning, InputError

# Each is imported on first use, so that `import fidicl_jax` does not start JAX.
_MODULES = {
    "Experiment": "config.experiment",
    "FewShotClassifier": "predict.classifier",
    "Results": "results.loading",
    "add_method": "fusion.methods",
    "evaluate": "api.evaluate",
    "export_checkpoint": "model.checkpoint",
    "load_checkpoint": "model.checkpoint",
    "load_config": "config.experiment",
    "load_results": "results.loading",
}
__all__ = ["FidiclWarning", "InputError", *_MODULES]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("fidicl-jax")
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
