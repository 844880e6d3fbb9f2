"""P3's tasks: rendered rows from the Hub or, with a mirror, raw rows through promptsource."""

import re
from collections.abc import Hashable, Sequence
from pathlib import Path
from random import Random
from typing import Any

from fidicl_jax.data import paper
from fidicl_jax.data.mirror import mirror
from fidicl_jax.tasks import promptsource
from fidicl_jax.tasks.hub import Cost, HubSet
from fidicl_jax.tasks.parquet import ParquetRows, files_of
from fidicl_jax.tasks.registry import add_mixture, add_task
from fidicl_jax.tasks.rows import FileRows, RawRow, RawRows, files_version, in_mirror
from fidicl_jax.tasks.source import Text, TextSource

P3 = "bigscience/P3"
TRAIN_CAP = 50_000
_COLUMNS = ("inputs_pretokenized", "targets_pretokenized", "answer_choices")


def config_name(path: str, template: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.]+", "_", f"{path.replace('/', '_')}_{template}")


class P3Source(TextSource):
    """One data set under one template. `path` includes any subset, as in `glue/mrpc`."""

    built_in = True

    def __init__(self, config: str, path: str, dataset: str, template: str, **more: Any) -> None:
        super().__init__(dataset, template, **more)
        self.config, self.path = config, path
        self._prompt: promptsource.PromptTemplate | None = None

    def is_mirrored(self) -> bool:
        folder = mirror()
        return folder is not None and (folder / "raw" / self.path / "train.jsonl").exists()

    def stored_splits(self) -> Sequence[str]:
        # On the Hub some configs have no validation split, and meta-training reads none.
        return self.splits if mirror() else ["train"]

    def on_hub(self, split: str) -> Sequence[HubSet]:
        return [] if mirror() else [HubSet(P3, self.config)]

    def costs(self, split: str, cap: int | None) -> dict[Hashable, Cost]:
        if self.on_hub(split) != [HubSet(P3, self.config)]:
            return super().costs(split, cap)
        rows = self._hub_rows(split)
        return {(self.config, split): rows.cost(self.kept(rows, split, cap))}

    def version(self, split: str) -> str:
        if mirror():
            return f"{files_version([self.file(split)])} {self.prompt()}"
        files_of(data := HubSet(P3, self.config), split)  # or it is absent
        return data.version()

    def rows(self, split: str) -> RawRows:
        self._prompt = None  # the mirror may have changed
        return FileRows(self.file(split)) if mirror() else self._hub_rows(split)

    def _hub_rows(self, split: str) -> ParquetRows:
        """Reads Parquet directly: `datasets` would parse 660 configs and fetch every split."""
        return ParquetRows(HubSet(P3, self.config), split, _COLUMNS)

    def render(self, row: RawRow, rng: Random) -> Sequence[Text]:
        if "inputs_pretokenized" in row:
            x, y = row["inputs_pretokenized"].strip(), row["targets_pretokenized"].strip()
            choices = [choice.strip() for choice in row.get("answer_choices") or ()]
            return [] if y == "<NO LABEL>" else [Text(x, y, choices)]
        # Templates would take a hidden label's -1 for the last choice.
        if row.get("label") in (-1, "-1", ""):
            return []
        self._prompt = self._prompt or self.prompt()
        return [text] if (text := self._prompt.render(row, rng)) else []

    def prompt(self) -> promptsource.PromptTemplate:
        return promptsource.template(self.path, self.template)

    def file(self, split: str) -> Path:
        return in_mirror(self.dataset, f"raw/{self.path}/{split}.jsonl")


def register() -> None:
    tasks = []
    for path, templates in paper.TRAIN_TEMPLATES.items():
        for template in templates:
            name = config_name(path, template)
            source = P3Source(name, path, path, template, caps={"train": TRAIN_CAP})
            tasks.append(add_task(name, source))
    add_mixture("p3_train", tasks)
