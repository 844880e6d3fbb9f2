"""Facts from FiD-ICL (Ye et al., ACL 2023).

`tasks.json` has the task lists and support rows of the authors' repository, INK-USC/FiD-ICL.
`results.csv` has the accuracies, in percent, of the paper's Tables 7 to 12.
"""

import csv
import json
from functools import cache
from pathlib import Path
from typing import NamedTuple

RESULTS = Path(__file__).with_name("results.csv")
SEEDS = (0, 1, 32, 42, 1024)


class HeldOut(NamedTuple):
    dataset: str
    query_split: str
    query_rows: int
    support_split: str
    support_split_rows: int
    templates: list[str]
    zero_shot_templates: list[str]  # these apply to only some rows, so they have no supports
    support_rows: dict[str, dict[str, list[int]]]  # by shots, then by seed


_LISTS = json.loads(Path(__file__).with_name("tasks.json").read_text(encoding="utf-8"))
TRAIN_TEMPLATES: dict[str, list[str]] = _LISTS["train"]
HELD_OUT = {name: HeldOut(**facts) for name, facts in _LISTS["held_out"].items()}
BIGBENCH: list[str] = _LISTS["bigbench"]
SUITES: dict[str, list[str]] = _LISTS["suites"] | {"bigbench_valid": BIGBENCH}


@cache
def starting_points() -> list[str]:
    """Returns the starting models of the paper's tables, each as "size/init"."""
    rows = csv.DictReader(RESULTS.read_text(encoding="utf-8").splitlines())
    found = {
        f"{row['size']}/{row['init']}" for row in rows if row["init"] not in ("none", "quoted")
    }
    return sorted(found)
