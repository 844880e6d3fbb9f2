"""BIG-bench's records, in the columns of INK-USC/predicting-big-bench."""

import logging

import numpy as np

from fidicl_jax.crosstask.forecast.records import Records

log = logging.getLogger(__name__)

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


def filtered(records: Records, target: str) -> Records:
    """Applies the paper's filters to BIG-bench's records, and scales their scores to 0 to 1.

    Records that lack BIG-bench's columns are returned unchanged.
    """
    if not records.columns.keys() >= _COLUMNS:
        return records
    columns, total = records.columns, len(records.scores)
    preferred = np.array([cell.lower() in ("true", "1") for cell in columns[_PREFERRED]])
    known = np.isin(columns["model_family"], _FAMILIES) & np.isin(columns["metric_name"], _METRICS)
    records = records.where(preferred & known)
    subtasks = records.groups(["task", "subtask"]).astype(int)
    records = records.where(np.isin(subtasks, subtasks[records.scores != 0]))
    rouge = records.columns["metric_name"] == _ROUGE
    scale = 100 if (records.scores[rouge] > 1).any() else 1
    kept = {name: cells for name, cells in records.columns.items() if name != _PREFERRED}
    records = Records(kept, np.where(rouge, records.scores / scale, records.scores)).checked(target)
    log.info(f"BIG-bench's filters keep {len(records.scores):,} of {total:,} records.")
    return records
