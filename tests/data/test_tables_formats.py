import gzip
import io
import os
import tracemalloc
import zipfile
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fidicl_jax.data.tables import (
    ReadOptions,
    lines,
    open_table,
    prediction_columns,
    write_with_columns,
)
from fidicl_jax.data.tables.columns import unique_names
from fidicl_jax.errors import FidiclWarning, InputError

pytestmark = pytest.mark.filterwarnings("error::fidicl_jax.errors.FidiclWarning")

TEXT = {"text": ("text",)}
CSV = "text,id\nCafé,1\nb,2\n".encode()
JSONL = '{"text": "Café"}\n{"text": "b"}\n'.encode()
TEXTS = ["Café", "b"]


def texts(table):
    return [row.values[table.found["text"]] for row in table]


@pytest.mark.parametrize(
    ("content", "stated"), [(CSV, None), (JSONL, "jsonl"), (gzip.compress(CSV), "csv.gz")]
)
def test_standard_input_can_be_read_many_times(monkeypatch, content, stated):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))
    for _ in range(2):
        table = open_table(Path("-"), TEXT, options=ReadOptions(format=stated))
        assert texts(table) == texts(table) == TEXTS
        assert next(iter(table)).where.startswith("standard input, line ")


def test_a_pipe_from_process_substitution():
    reading, writing = os.pipe()
    os.write(writing, CSV)
    os.close(writing)
    table = open_table(Path(f"/dev/fd/{reading}"), TEXT)
    os.close(reading)
    assert texts(table) == texts(table) == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "stated"),
    [
        ("export.dat", CSV, "CSV"),
        ("t.csv", JSONL, ".jsonl"),
        ("T.CSV.GZ", gzip.compress(CSV), None),
        ("t.jsonl.gz", gzip.compress(JSONL), None),
        ("t.gz", gzip.compress(JSONL), "jsonl"),
    ],
)
def test_the_format_is_the_one_stated_or_the_end_of_the_name(tmp_path, name, content, stated):
    (tmp_path / name).write_bytes(content)
    assert texts(open_table(tmp_path / name, TEXT, options=ReadOptions(format=stated))) == TEXTS


@pytest.mark.parametrize("packed", ["gz", "bz2", "xz", "zip"])
@pytest.mark.parametrize("kind", ["csv", "json"])
def test_files_that_pandas_compressed(tmp_path, kind, packed):
    path = tmp_path / f"t.{kind}.{packed}"
    getattr(pd.DataFrame({"text": TEXTS}), f"to_{kind}")(path)
    assert texts(open_table(path, TEXT)) == TEXTS
    (tmp_path / "t.csv").write_bytes(whole := path.read_bytes())
    with pytest.raises(InputError, match=rf"\.csv\.{packed}"):
        open_table(tmp_path / "t.csv", TEXT)
    for damaged in (whole[: len(whole) // 2], CSV):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match="not a whole"):
            open_table(path, TEXT)


def test_a_zip_archive_holds_one_table(tmp_path):
    path = tmp_path / "t.csv.zip"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("__MACOSX/._t.csv", b"\0")
        archive.writestr("t.csv", CSV)
    assert texts(open_table(path, TEXT)) == TEXTS
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("other.csv", CSV)
    with pytest.raises(InputError, match="holds 2 files"):
        open_table(path, TEXT)


def saved(method):
    buffer = io.BytesIO()
    getattr(pd.DataFrame({"text": TEXTS}), method)(buffer)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", gzip.compress(CSV), r"is a gzip file.*\.csv\.gz"),
        ("t.jsonl", gzip.compress(JSONL), r"is a gzip file.*\.jsonl\.gz"),
        ("t.csv", saved("to_excel"), r"is a workbook.*\.xlsx"),
        ("t.json", saved("to_parquet"), r"is a Parquet file.*\.parquet"),
        ("t.parquet.gz", saved("to_parquet"), r"is a Parquet file.*\.parquet,"),
        ("t.csv.gz", gzip.compress(JSONL), r"is JSON.*\.jsonl\.gz"),
        ("t.csv", JSONL, "is JSON"),
        ("t.xls", b"<html><table>", "is a web page"),
        ("t.csv.gz", CSV, "not a whole gzip file"),
        ("t.csv.gz", gzip.compress(CSV)[:-9], "not a whole gzip file"),
        ("t.gz", gzip.compress(CSV), "unknown format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_not_what_its_name_says(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message) as caught:
        open_table(tmp_path / name, TEXT)
    assert "--encoding" not in str(caught.value)


def test_a_folder_of_parquet_files_is_one_table(tmp_path):
    parts = {
        "day=01/part.2.parquet": {"text": ["a"], "n": [None]},
        "day=01/part.10.parquet": {"text": ["b"], "n": [1]},
        "day=02%2F3/part.parquet": {"n": [2], "text": ["c"]},
        "day=__HIVE_DEFAULT_PARTITION__/000000_0": {"text": ["d"]},
        "_temporary/part.parquet": {"text": ["no"]},
    }
    folder = tmp_path / "table.parquet"
    for name, columns in parts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), folder / name)
    (folder / "_SUCCESS").touch()
    (folder / "day=01/.part.2.parquet.crc").write_bytes(b"crc")
    table = open_table(folder, TEXT)
    with write_with_columns(tmp_path / "out.parquet", table, prediction_columns()) as write:
        for row in table:
            write(row, "x", None, None)
    assert pq.read_table(tmp_path / "out.parquet", columns=[*table.columns]).to_pydict() == {
        "text": ["a", "b", "c", "d"],
        "n": [None, 1, 2, None],
        "day": ["01", "01", "02/3", None],
    }


def test_a_folder_that_is_not_one_table(tmp_path):
    with pytest.raises(InputError, match="no Parquet files"):
        open_table(tmp_path, TEXT)
    pq.write_table(pa.table({"text": [["a"]]}), tmp_path / "a.parquet")
    with pytest.raises(InputError, match=r"a\.parquet, row 1: the text is a list"):
        open_table(tmp_path, TEXT)
    pq.write_table(pa.table({"text": [1]}), tmp_path / "b.parquet")
    with pytest.raises(InputError, match="do not agree"):
        open_table(tmp_path, TEXT)
    (tmp_path / "_delta_log").mkdir()
    with pytest.raises(InputError, match="Delta"):
        open_table(tmp_path, TEXT)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_the_encoding_is_found_wherever_the_sample_is_cut(tmp_path, monkeypatch, recwarn, encoding):
    rows = ["plain"] * 9 + ["é à … é à"] * 9
    (tmp_path / "t.csv").write_text("\n".join(["text", *rows]), encoding=encoding)
    for size in range(8, 40):
        monkeypatch.setattr(lines, "_BLOCK", size)
        assert texts(open_table(tmp_path / "t.csv", TEXT)) == rows
    assert any(each.category is FidiclWarning for each in recwarn) == (encoding == "cp1252")


@pytest.mark.parametrize(
    ("name", "start", "row"), [("t.csv", "text\n", "é{}\n"), ("t.json", "[", '{{"text":"{}"}},')]
)
def test_a_large_file_is_not_held_whole(tmp_path, name, start, row):
    (tmp_path / name).write_text(start + row.format("a" * 1000) * 20_000, encoding="utf-8")
    tracemalloc.start()
    try:
        assert len(open_table(tmp_path / name, TEXT, limit=19_000)) == 19_000
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


def test_very_many_columns_of_one_name(tmp_path):
    assert unique_names(["x"] * 100_000)[-1] == "x_100000"
    (tmp_path / "t.csv").write_text("text" + ",x" * 20_000 + "\na\n")
    with pytest.raises(InputError, match="at most 16,384 columns"):
        open_table(tmp_path / "t.csv", TEXT)
