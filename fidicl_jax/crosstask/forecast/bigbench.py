"""BIG-bench's records, in the columns of INK-USC/predicting-big-bench."""

import numpy as np

from fidicl_jax.crosstask.forecast.records import Records

_PREFERRED = "is_preferred_metric"
_COLUMNS = {"task", "subtask", "model_family", "model_name", "n_shot", "metric_name", _PREFERRED}
_FAMILIES = ("BIG-G T=0", "BIG-G T=1", "BIG-G sparse", "PaLM", "GPT", "Gopher")
_METRICS = _, _, _ROUGE = "exact_str_match", "multiple_choice_grade", "rougeLsum"
_MODEL = ("subtask", "model_family")
# The columns in which the records of one fold agree.
SPLITS = {
    "L1": (*_MODEL, "total_params", "n_shot"),
    "L2.1": (*_MODEL, "total_params"),
    "L2.2": (*_MODEL, "n_shot"),
    "L3": _MODEL,
    "L4": ("task", "model_family"),
}


def recognises(records: Records) -> bool:
    return records.columns.keys() >= _COLUMNS


def filtered(records: Records) -> Records:
    """By those of the paper's filters that its columns allow, with scores from 0 to 1."""
    columns = records.columns
    preferred = np.array([cell.lower() in ("true", "1") for cell in columns[_PREFERRED]])
    records = records.where(
        preferred
        & np.isin(columns["model_family"], _FAMILIES)
        & np.isin(columns["metric_name"], _METRICS)
    )
    subtasks = records.groups(["task", "subtask"]).astype(int)
    records = records.where(np.isin(subtasks, subtasks[records.scores != 0]))
    rouge = records.columns["metric_name"] == _ROUGE
    scale = 100 if (records.scores[rouge] > 1).any() else 1
    kept = {name: cells for name, cells in records.columns.items() if name != _PREFERRED}
    return Records(kept, np.where(rouge, records.scores / scale, records.scores))
