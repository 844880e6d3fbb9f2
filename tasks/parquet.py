"""Reads a split from Parquet files on the Hub, fetching only the row groups that are asked for."""

import io
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq
from huggingface_hub import hf_hub_url
from jaxtyping import Int

from fidicl_jax.errors import InputError
from fidicl_jax.io.atomic import replacing
from fidicl_jax.io.identity import key_of
from fidicl_jax.tasks import hub
from fidicl_jax.tasks.hub import Cost, HubSet, Unreachable
from fidicl_jax.tasks.rows import Absent, RawRow

_LEAST_GROUPS = 8  # in case the rows are sorted by label
_REQUEST_BYTES = 32 << 20
_TEXT_PER_TOKEN_BYTE = 2  # about four characters make a token, which takes two bytes


class _HubFile(NamedTuple):
    repo: str
    url: str
    size: int
    folder: Path  # for its footer, and the row groups that have been fetched


class _RowGroup(NamedTuple):
    file: _HubFile
    number: int
    rows: int
    span: range  # of bytes in the file
    packed: int  # the bytes of the wanted columns
    unpacked: int

    @property
    def path(self) -> Path:
        return self.file.folder / f"{self.number}.parquet"


class _Remote(io.RawIOBase):
    """A file read by range requests. `span` is fetched in one, as Arrow would ask by column."""

    def __init__(self, file: _HubFile, span: range = range(0)) -> None:
        self._file, self._at = file, 0
        self._start, self._held = 0, b""
        if span:
            self._fetch(span.start, span.stop)

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._file.size)[whence]
        return self._at

    def read(self, size: int = -1) -> bytes:
        start, self._at = self._at, min(self._file.size, self._at + size)
        if not self._start <= start <= self._at <= self._start + len(self._held):
            self._fetch(start, self._at)
        return self._held[start - self._start : self._at - self._start]

    def _fetch(self, start: int, stop: int) -> None:
        response = hub.get(self._file.url, {"Range": f"bytes={start}-{stop - 1}"})
        self._start = start if response.status_code == 206 else 0  # a proxy may send it all
        self._held = response.content


def files_of(data: HubSet, split: str) -> list[_HubFile]:
    """Returns the files `<config>/<split>-*.parquet`, as `push_to_hub` lays a data set out."""
    commit, prefix = data.commit(), f"{data.config}/{split}-"
    folder = hub.folder_of(data.repo, commit)
    files = [
        _HubFile(
            data.repo,
            hf_hub_url(data.repo, name, repo_type="dataset", revision=commit),
            size,
            folder / key_of(name),
        )
        for name, size in data.files().items()
        if name.startswith(prefix) and name.endswith(".parquet")
    ]
    if not files:
        raise Absent(data.repo, f"{data.repo} has no {prefix}*.parquet at commit {commit[:8]}")
    return sorted(files)


@lru_cache(maxsize=16)
def _footer(file: _HubFile) -> pq.FileMetaData:
    if not (path := file.folder / "footer").exists():
        with hub.asking(file.repo, file.folder, otherwise=Unreachable):
            footer = pq.read_metadata(_Remote(file))
        file.folder.mkdir(parents=True, exist_ok=True)
        with replacing(path) as temporary:
            footer.write_metadata_file(str(temporary))
    return pq.read_metadata(path)


class ParquetRows:
    """A split's rows, numbered across its files, with those of `columns` that a file has."""

    def __init__(self, data: HubSet, split: str, columns: Collection[str]) -> None:
        self._columns = columns
        self._groups = [group for file in files_of(data, split) for group in self._groups_of(file)]
        self._starts = np.cumsum([0, *(group.rows for group in self._groups)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __iter__(self) -> Iterator[RawRow]:
        return (row for _, row in self.select(range(len(self))))

    def pool(self, count: int) -> Int[np.ndarray, " rows"]:
        """Returns the rows of the fewest evenly spaced row groups that hold `count` of them."""
        sizes, everything = np.diff(self._starts), np.arange(len(self._groups))
        spreads = (_spread(everything, n) for n in range(1, len(sizes) + 1))
        chosen = next(groups for groups in spreads if sizes[groups].sum() >= count)
        if len(chosen) < _LEAST_GROUPS:
            files = {self._groups[index].file for index in chosen}
            near = np.flatnonzero([group.file in files for group in self._groups])
            chosen = np.union1d(chosen, _spread(near, min(len(near), _LEAST_GROUPS)))
        return np.concatenate([np.arange(*self._starts[n : n + 2]) for n in chosen])

    def cost(self, kept: Sequence[int]) -> Cost:
        wanted = [(self._groups[index], len(rows)) for index, rows in self._by_group(kept).items()]
        lacking = [group for group, _ in wanted if not group.path.exists()]
        text = sum(group.unpacked * count // group.rows for group, count in wanted)
        return Cost(
            sum(len(group.span) for group in lacking),
            sum(group.packed for group in lacking),
            text // _TEXT_PER_TOKEN_BYTE,
        )

    def select(self, kept: Sequence[int]) -> Iterator[tuple[int, RawRow]]:
        """Yields the rows with the sorted numbers `kept`, fetching their row groups as needed."""
        wanted = self._by_group(kept)
        for index, numbers in wanted.items():
            if not (path := self._groups[index].path).exists():
                self._fetch(index, wanted)
            try:
                table = pq.ParquetFile(path).read(use_threads=False)
            except (OSError, ValueError):
                raise InputError(f"{path} is damaged; delete it and build again") from None
            start = 0
            for batch in table.take(numbers - self._starts[index]).to_batches(1000):
                yield from zip(numbers[start:].tolist(), batch.to_pylist(), strict=False)
                start += len(batch)

    def _by_group(self, kept: Sequence[int]) -> dict[int, Int[np.ndarray, " rows"]]:
        numbers = np.asarray(kept, int)
        parts = np.split(numbers, numbers.searchsorted(self._starts[1:-1]))
        return {index: part for index, part in enumerate(parts) if len(part)}

    def _fetch(self, index: int, wanted: Collection[int]) -> None:
        """Caches a row group and the wanted ones that follow it, as the Hub limits requests."""
        run = [first := self._groups[index]]
        while index + len(run) in wanted:
            after = self._groups[index + len(run)]
            far = after.span.stop - first.span.start > _REQUEST_BYTES
            if after.file != first.file or far or after.path.exists():
                break
            run.append(after)
        with hub.asking(first.file.repo, first.file.folder, otherwise=Unreachable):
            remote = _Remote(first.file, range(first.span.start, run[-1].span.stop))
            file = pq.ParquetFile(remote, metadata=_footer(first.file), pre_buffer=False)
            columns = [name for name in file.schema_arrow.names if name in self._columns]
            tables = [
                file.read_row_group(group.number, columns, use_threads=False) for group in run
            ]
        first.file.folder.mkdir(parents=True, exist_ok=True)
        for group, table in zip(run, tables, strict=True):
            with replacing(group.path) as temporary:
                pq.write_table(table, temporary, compression="zstd")

    def _groups_of(self, file: _HubFile) -> Iterator[_RowGroup]:
        footer = _footer(file)
        for number in range(footer.num_row_groups):
            group = footer.row_group(number)
            chunks = [group.column(n) for n in range(group.num_columns)]
            wanted = [
                chunk for chunk in chunks if chunk.path_in_schema.split(".")[0] in self._columns
            ]
            starts = [chunk.dictionary_page_offset or chunk.data_page_offset for chunk in chunks]
            stop = max(
                at + chunk.total_compressed_size for at, chunk in zip(starts, chunks, strict=True)
            )
            yield _RowGroup(
                file,
                number,
                group.num_rows,
                range(min(starts), stop),
                sum(chunk.total_compressed_size for chunk in wanted),
                sum(chunk.total_uncompressed_size for chunk in wanted),
            )


def _spread(values: Int[np.ndarray, " values"], count: int) -> Int[np.ndarray, " count"]:
    """Returns the middle value of each of `count` equal parts."""
    return values[(2 * np.arange(count) + 1) * len(values) // (2 * count)]
