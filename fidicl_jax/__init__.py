"""FiD-ICL in JAX and Flax. The names exported here are the public Python interface."""

import importlib
import os
from typing import Any

from fidicl_jax.errors import FidiclWarning, InputError, Stopped

# In a clone, gin/, launch/ and tasks/ lie beside the package, which links to them. Git for Windows
# makes no links, so there the clone is searched too. Either way, `__path__[-1]` holds the three.
if not os.path.isdir(f"{__path__[0]}/launch"):  # noqa: PTH112
    __path__.append(os.path.dirname(__path__[0]))  # noqa: PTH120

# Each is imported on first use, so that `import fidicl_jax` does not start JAX.
_MODULES = {
    "Calibration": "predict.thresholds",
    "Check": "api.check",
    "Evaluation": "predict.evaluation",
    "check_file": "api.check",
    "serve": "service.server",
    "suggest_file": "predict.suggestions",
    "Estimate": "predict.summary",
    "Experiment": "config.experiment",
    "FewShotClassifier": "predict.classifier",
    "TrainingRun": "api.training_run",
    "Results": "results.loading",
    "PredictedRow": "predict.records",
    "PredictionSummary": "predict.summary",
    "T5": "model.t5",
    "T5Config": "model.config",
    "add_learner": "learners.registry",
    "add_method": "fusion.methods",
    "compare": "report.writing",
    "evaluate": "api.evaluate",
    "export_checkpoint": "model.checkpoint",
    "export_tasks": "api.tasks",
    "fid_loss": "fusion.fid_loss",
    "generate": "predict.answers",
    "load_checkpoint": "model.checkpoint",
    "load_config": "config.experiment",
    "predict_file": "predict.files",
    "run_study": "studies.run",
    "load_run": "api.training_run",
    "train": "api.train",
    "load_results": "results.loading",
    "write_report": "report.writing",
}
__all__ = ["FidiclWarning", "InputError", "Stopped", *_MODULES]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("fidicl-jax")
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
