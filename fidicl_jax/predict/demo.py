"""The built-in example: help-desk messages, and the time that two methods take on them."""

import time
from pathlib import Path

from fidicl_jax.data.tables import ReadOptions
from fidicl_jax.errors import InputError
from fidicl_jax.model import runtime
from fidicl_jax.model.checkpoint import Checkpoint
from fidicl_jax.predict.models import Models
from fidicl_jax.predict.predictor import Predictor
from fidicl_jax.predict.prompt import Prompt
from fidicl_jax.predict.rows import RowReader
from fidicl_jax.predict.settings import Settings
from fidicl_jax.predict.task import FewShotTask

SUPPORT = Path(__file__).with_name("demo_data") / "support.csv"
QUERIES = SUPPORT.with_name("queries.csv")
_COPIES = {
    "pool.csv": SUPPORT.with_name("pool.csv"),
    "labelled.csv": SUPPORT,
    "heldout.csv": SUPPORT.with_name("heldout.csv"),
    "rows.csv": QUERIES,
}


def copy_files(folder: Path) -> list[str]:
    """Copies the example's tables, over no other file, and returns their names."""
    for name, source in _COPIES.items():
        if (folder / name).exists() and (folder / name).read_bytes() != source.read_bytes():
            raise InputError(f"{folder / name} exists already; name another folder")
    folder.mkdir(parents=True, exist_ok=True)
    for name, source in _COPIES.items():
        (folder / name).write_bytes(source.read_bytes())
    return [*_COPIES]


@runtime.compile_cache()
def seconds_per_query(checkpoint: Checkpoint, fusion: str) -> float:
    """Times the method `fusion` on the example's queries, once it is compiled."""
    reader, record = RowReader(Prompt()), checkpoint.record
    shots, queries = (
        list(reader.items(reader.open(path, ReadOptions(), labelled=True, limit=None)))
        for path in (SUPPORT, QUERIES)
    )
    task = FewShotTask(shots, tuple(sorted({shot.label for shot in shots})))
    settings = Settings(fusion=fusion, layout=record.layout, ensemble_rule=record.ensemble_rule)
    predictor = Predictor(Models(checkpoint), task, reader.prompt, settings)
    list(predictor.predict(queries))
    start = time.perf_counter()
    list(predictor.predict(queries))
    return (time.perf_counter() - start) / len(queries)
