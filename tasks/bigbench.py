"""The 14 BIG-bench tasks on which the paper selects checkpoints."""

import json
from collections.abc import Sequence
from pathlib import Path
from random import Random

from fidicl_jax.data import paper
from fidicl_jax.data.mirror import mirror
from fidicl_jax.data.store import ANY_SEED, SupportSets
from fidicl_jax.errors import InputError
from fidicl_jax.tasks.hub import HubSet
from fidicl_jax.tasks.registry import add_mixture, add_task
from fidicl_jax.tasks.rows import RawRow, RawRows, files_version, in_mirror
from fidicl_jax.tasks.source import Text, TextSource, select

HUB = "tasksource/bigbench"
_SUPPORT_ROWS = 32


class BigBenchSource(TextSource):
    """A BIG-bench task. Its one support set is the head of the train split."""

    built_in = True

    def __init__(self, task: str) -> None:
        splits = ("train", "validation", "support")
        super().__init__(task, "bigbench", splits=splits, caps={"validation": 1000})

    def stored_splits(self) -> Sequence[str]:
        return ["validation", "support"]  # BIG-bench asks not to be trained on

    def on_hub(self, split: str) -> Sequence[HubSet]:
        return [] if mirror() else [HubSet(HUB, self.dataset)]

    def version(self, split: str) -> str:
        return files_version(self._files()) if mirror() else HubSet(HUB, self.dataset).version()

    def rows(self, split: str) -> RawRows:
        if split == "support":
            train = self.rows("train")
            return [row for _, row in select(train, range(min(_SUPPORT_ROWS, len(train))))]
        if not mirror():
            return HubSet(HUB, self.dataset).rows(split)
        rows = [row for path in self._files() for row in _read_task(path)]
        Random(0).shuffle(rows)
        cut = max(16, len(rows) // 5)
        return rows[cut:] if split == "train" else rows[:cut]

    def render(self, row: RawRow, rng: Random) -> Sequence[Text]:
        if not row["targets"]:
            return []
        gold = row["targets"][0]
        if self.dataset == "strategyqa":  # its targets go on to give a reason
            gold = gold.partition(".")[0]
        choices = [choice.strip() for choice in row["multiple_choice_targets"]]
        return [Text(row["inputs"].strip(), gold.strip(), choices)]

    def support_sets(self) -> SupportSets:
        count = len(self.rows("support"))
        return {str(count): {ANY_SEED: list(range(count))}}

    def _files(self) -> list[Path]:
        return sorted(in_mirror(self.dataset, f"bigbench/{self.dataset}").rglob("task.json"))


def _read_task(path: Path) -> list[RawRow]:
    """Reads a `task.json` into the columns and zero-shot form that the Hub has."""
    rng, rows = Random(0), []
    try:
        task = json.loads(path.read_bytes())
        for example in task.get("examples", ()):
            scores = example["target_scores"]
            # The files often list the right choice first.
            choices = rng.sample(list(scores), len(scores))
            listed = choices if task.get("append_choices_to_input", True) else []
            parts = [
                task.get("task_prefix", ""),
                task.get("example_input_prefix", "\nQ: "),
                example["input"],
                *(task.get("choice_prefix", "\n  choice: ") + choice for choice in listed),
                task.get("example_output_prefix", "\nA: "),
            ]
            gold = max(scores, key=scores.get)
            rows.append(
                {"inputs": "".join(parts), "targets": [gold], "multiple_choice_targets": choices}
            )
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is not a multiple-choice BIG-bench task ({error!r})") from None
    return rows


def register() -> None:
    add_mixture("bigbench_valid", [add_task(task, BigBenchSource(task)) for task in paper.BIGBENCH])
