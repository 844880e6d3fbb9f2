"""`fidicl predict --generate`: sends free-text answers to a file or the terminal."""

import argparse
from contextlib import closing
from itertools import islice, tee

import pyarrow as pa

from fidicl_jax.cli import terminal
from fidicl_jax.data.tables import Table
from fidicl_jax.data.tables.output import write_with_columns
from fidicl_jax.errors import InputError
from fidicl_jax.fusion.beams import Search
from fidicl_jax.fusion.methods import AUTO, OTHER_NAMES
from fidicl_jax.io import progress
from fidicl_jax.model.hardware import Hardware
from fidicl_jax.model.loading import DEFAULT_MODEL, open_model
from fidicl_jax.predict.answers import Answerer
from fidicl_jax.predict.journal import Journal
from fidicl_jax.predict.rows import RowReader
from fidicl_jax.predict.settings import Settings
from fidicl_jax.predict.task import Item, check_shot_count

_SEARCH = ("beams", "max_new_tokens")
_FOR_CHOICES = (
    *("choices", "choices_column", "classifier", "save_classifier", "descriptions", "top"),
    *("threshold", "priors", "multi_label", "explain", "length_normalize"),
)


def search_of(args: argparse.Namespace) -> Search | None:
    """None without --generate. It refuses flags that do not go together."""
    given = {name: getattr(args, name) for name in _SEARCH if getattr(args, name)}
    misplaced = [name for name in _FOR_CHOICES if getattr(args, name) is not None]
    for name in misplaced if args.generate else given:
        why = "does not go with" if args.generate else "needs"
        raise InputError(f"--{name.replace('_', '-')} {why} --generate")
    if args.generate and args.fusion in set(OTHER_NAMES) - {AUTO}:
        raise InputError(f"--generate needs a fusion method, such as fid, not {args.fusion}")
    return Search(**given) if args.generate else None


def run(
    args: argparse.Namespace,
    settings: Settings,
    search: Search,
    reader: RowReader,
    shots: list[Item],
    table: Table,
    mesh: Hardware,
) -> None:
    check_shot_count(len(shots), str(args.support))
    checkpoint = open_model(args.model or DEFAULT_MODEL, args.dtype or "auto", mesh)
    answerer = Answerer(checkpoint, shots, reader.prompt, settings, search)
    identity = checkpoint.fingerprint, checkpoint.model.dtype_name, settings, search, reader, shots
    fusion = checkpoint.record.fusion if settings.fusion == AUTO else settings.fusion
    journal = args.output and Journal(args.output, repr(identity).encode())
    if done := journal.resume(reader.items(table)) if journal else 0:
        terminal.say(f"Resuming: {done:,} of {len(table):,} rows are done already.")
    ahead, behind = tee(islice(reader.items(table), done, None))
    left = len(table) - done
    with closing(progress.track(answerer(ahead), left, "rows", kept=True)) as answers:
        pairs = zip(answers, behind, strict=True)
        if not journal:
            for answer, item in pairs:
                terminal.print_row([" | ".join(map(str, item.fields.values()))], [terminal.width()])
                print(terminal.plain(f"  {answer or ''}"))
            return
        journal.add(({"answer": answer}, item) for answer, item in pairs)
    with write_with_columns(args.output, table, {"prediction": pa.string()}) as write:
        for row, (record, _) in zip(table, journal.read(reader.items(table)), strict=True):
            write(row, record["answer"])
    journal.path.unlink(missing_ok=True)
    terminal.say(f"Wrote {args.output}.")
