"""The paper's 11 held-out tasks, with their published supports."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from fidicl_jax.data import paper
from fidicl_jax.data.mirror import mirror
from fidicl_jax.data.store import SupportSets
from fidicl_jax.data.tables import as_text, open_table
from fidicl_jax.errors import InputError
from fidicl_jax.io.identity import key_of
from fidicl_jax.io.paths import cache_dir
from fidicl_jax.tasks.hub import HubSet
from fidicl_jax.tasks.p3 import P3Source, config_name
from fidicl_jax.tasks.registry import add_mixture, add_task
from fidicl_jax.tasks.rows import Absent, FileRows, RawRow, RawRows, files_version, in_mirror
from fidicl_jax.tasks.source import select

STORY_CLOZE = "story_cloze"
STORY_CLOZE_FILE = "raw/story_cloze/2016/cloze_test_val__spring2016 - cloze_test_ALL_val.csv"
_STORY_CLOZE_COLUMNS = {
    **{f"input_sentence_{n}": [f"InputSentence{n}"] for n in (1, 2, 3, 4)},
    **{f"sentence_quiz{n}": [f"RandomFifthSentenceQuiz{n}"] for n in (1, 2)},
    "answer_right_ending": ["AnswerRightEnding"],
}
_HUB_OWNERS = {
    "anli": "facebook",
    "hellaswag": "Rowan",
    "super_glue": "aps",
    "winogrande": "allenai",
}


class _Supports(NamedTuple):
    rows: list[RawRow]
    sets: SupportSets


class HeldOutSource(P3Source):
    """The `support` split holds every published shot, as raw rows under the queries' template."""

    def __init__(self, config: str, task: str, template: str) -> None:
        self.facts = facts = paper.HELD_OUT[task]
        self.has_supports = template in facts.templates
        present = {"train": task != STORY_CLOZE, "validation": True, "support": self.has_supports}
        splits = [split for split, is_there in present.items() if is_there]
        super().__init__(config, facts.dataset, task, template, splits=splits)

    def stored_splits(self) -> Sequence[str]:
        return [split for split in self.splits if split != "train"]

    def on_hub(self, split: str) -> Sequence[HubSet]:
        if mirror() or self.dataset == STORY_CLOZE:
            return []
        return [_raw_set(self.dataset)] if split == "support" else super().on_hub(split)

    def version(self, split: str) -> str:
        if split == "support" and self.on_hub(split):
            numbers = key_of(self.facts.support_split, self.facts.support_rows)
            return f"{_raw_set(self.dataset).version()} {numbers} {self.prompt()}"
        if split == "support":
            return f"{key_of(self._supports())} {self.prompt()}"
        if self.dataset == STORY_CLOZE:
            return f"{files_version([_story_cloze_file()])} {self.prompt()}"
        return super().version(split)

    def rows(self, split: str) -> RawRows:
        self._prompt = None
        if split == "support":
            return self._supports().rows
        return _story_cloze_rows() if self.dataset == STORY_CLOZE else super().rows(split)

    def support_sets(self) -> SupportSets:
        return self._supports().sets if self.has_supports else {}

    def file(self, split: str) -> Path:
        return super().file(
            self.facts.support_split if split == "train" else self.facts.query_split
        )

    def _supports(self) -> _Supports:
        if self.on_hub("support"):
            return _read_supports(self.dataset, None, _raw_set(self.dataset).version())
        files = []
        if self.dataset == STORY_CLOZE:
            files = [_story_cloze_file()]
        elif folder := mirror():
            files = sorted([*folder.glob(f"raw/{self.path}/*.jsonl"), *folder.glob("fewshot/*/*")])
        return _read_supports(self.dataset, mirror(), files_version(files))


def _raw_set(task: str) -> HubSet:
    name, _, subset = paper.HELD_OUT[task].dataset.partition("/")
    return HubSet(f"{_HUB_OWNERS[name]}/{name}", subset or None)


@lru_cache(maxsize=2)  # a task's templates ask in a row
def _read_supports(task: str, folder: Path | None, _version: str) -> _Supports:
    facts = paper.HELD_OUT[task]
    train: RawRows = []
    if task == STORY_CLOZE:
        train = _story_cloze_rows()
    elif folder is None:
        train = _raw_set(task).rows(facts.support_split)
    elif (path := folder / "raw" / facts.dataset / f"{facts.support_split}.jsonl").exists():
        train = FileRows(path)

    # Row numbers mean nothing in a sample of the split.
    if len(train) == facts.support_split_rows:
        lists = facts.support_rows
        numbers = sorted(
            {n for by_seed in lists.values() for rows in by_seed.values() for n in rows}
        )
        found = dict(select(train, numbers))
        sets = {
            shots: {seed: [numbers.index(n) for n in rows] for seed, rows in by_seed.items()}
            for shots, by_seed in lists.items()
        }
        return _Supports([found[number] for number in numbers], sets)
    if folder is None or task == STORY_CLOZE:
        raise InputError(
            f"{task} has {len(train):,} rows to draw shots from, not the "
            f"{facts.support_split_rows:,} that the published row numbers refer to"
        )
    stem = task.replace("_", "-") if facts.dataset == "anli" else facts.dataset.replace("/", "_")
    rows: list[RawRow] = []
    by_seed = {}
    for seed in paper.SEEDS:
        start = len(rows)
        rows += FileRows(in_mirror(task, f"fewshot/{stem}/{seed}.jsonl"))
        by_seed[str(seed)] = list(range(start, len(rows)))
    return _Supports(rows, {"16": by_seed})


def _story_cloze_file() -> Path:
    path = (mirror() or cache_dir()) / STORY_CLOZE_FILE
    if not path.exists():
        raise Absent(
            STORY_CLOZE,
            "ask its makers (the ROCStories group, University of Rochester) for the Spring 2016 "
            f"validation set, and save it as '{path}'",
        )
    return path


def _story_cloze_rows() -> list[RawRow]:
    table, rows = open_table(_story_cloze_file(), _STORY_CLOZE_COLUMNS), []
    for where, values in table:
        row = {name: as_text(values[column]) for name, column in table.found.items()}
        if (answer := row["answer_right_ending"].strip()) not in ("1", "2"):
            raise InputError(f"{where}: AnswerRightEnding must be 1 or 2")
        rows.append({**row, "answer_right_ending": int(answer)})
    return rows


def register() -> None:
    for task, facts in paper.HELD_OUT.items():
        suffix = task.removeprefix("anli") if facts.dataset == "anli" else ""
        members = []
        for template in facts.templates + facts.zero_shot_templates:
            name = config_name(facts.dataset, template) + suffix
            members.append(add_task(name, HeldOutSource(name, task, template)))
        add_mixture(task, members)
    for suite in ("meta_test_11", "meta_test_7"):
        add_mixture(suite, paper.SUITES[suite])
