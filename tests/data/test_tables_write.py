import csv
import datetime
import decimal
import json
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fidicl_jax.data.tables import check_output, open_table, prediction_columns, write_with_columns
from fidicl_jax.errors import FidiclWarning, InputError

TEXT = {"text": ("text",)}
quick = settings(
    max_examples=40,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
texts = st.text(st.sampled_from(',;\t"\r\n \\\u2028') | st.characters(codec="utf-8"), max_size=12)


def jsonl(folder, rows):
    path = folder / "in.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def predict(source, name):
    table, path = open_table(source, TEXT), source.with_name(name)
    with write_with_columns(path, table, prediction_columns()) as write:
        for row in table:
            if row.values["text"]:
                write(row, "a", {"a": -0.5, "b": -np.inf}, {"a": 1.0, "b": 0.0})
            else:
                write(row, None, None, None)
    return path


def read_jsonl(path):
    lines = path.read_text(encoding="utf-8").splitlines()
    return [json.loads(line, parse_constant=pytest.fail) for line in lines]


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def test_each_format_has_the_row_then_its_prediction(tmp_path):
    source = jsonl(tmp_path, [{"id": 1, "text": "é"}, {"id": 2, "text": ""}])
    names = ["id", "text", "prediction", "scores", "probabilities"]

    assert [list(row.items()) for row in read_jsonl(predict(source, "o.jsonl"))] == [
        list(zip(names, [1, "é", "a", {"a": -0.5, "b": None}, {"a": 1, "b": 0}], strict=True)),
        list(zip(names, [2, "", None, None, None], strict=True)),
    ]
    assert read_csv(predict(source, "o.csv")) == [
        names,
        ["1", "é", "a", '{"a": -0.5, "b": null}', '{"a": 1.0, "b": 0.0}'],
        ["2", "", "", "", ""],
    ]
    assert (tmp_path / "o.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    written = pq.read_table(predict(source, "o.parquet"))
    assert written.column_names == names
    assert written["scores"].to_pylist() == [[("a", -0.5), ("b", -np.inf)], None]


def test_csv_cells_never_start_a_formula(tmp_path):
    formulas = ["=1+1", "+A1", "-1+2", "@SUM(1)", "\tx", "\rx", " =1", "\n=1", "＝1", "-"]
    plain = ["-1", "-0.5", "+1e-3", "a=b", "'x"]
    source = jsonl(tmp_path, [{"text": text, "=h": -2} for text in formulas + plain])
    header, *rows = read_csv(predict(source, "o.csv"))
    assert header[1] == "'=h"
    assert [row[0] for row in rows] == [f"'{text}" for text in formulas] + plain
    assert {row[1] for row in rows} == {"-2"}


def test_an_earlier_prediction_is_kept_under_another_name(tmp_path):
    source = jsonl(tmp_path, [{"text": "x", "prediction": "old", "prediction_2": "older"}])
    with pytest.warns(FidiclWarning, match="'prediction' is written as 'prediction_3'"):
        [row] = read_jsonl(predict(source, "o.jsonl"))
    assert [row[f"prediction{end}"] for end in ("", "_2", "_3")] == ["a", "older", "old"]


def test_parquet_columns_keep_their_types(tmp_path):
    columns = {
        "text": pa.array(["x", None], pa.large_string()),
        "small": pa.array([1, None], pa.int8()),
        "single": pa.array([0.1, None], pa.float32()),
        "category": pa.array(["a", None]).dictionary_encode(),
        "instant": pa.array([1_700_000_000_000_000_001, None], pa.timestamp("ns", "UTC")),
        "duration": pa.array([1, None], pa.duration("ns")),
        "day": [datetime.date(2024, 2, 1), None],
        "price": [decimal.Decimal("1.10"), None],
        "bytes": [b"\xff", None],
        "nested": [{"a": [1.5]}, None],
        "map": pa.array([{"k": 1}, None], pa.map_(pa.string(), pa.int32())),
        "nothing": [None, None],
    }
    source = tmp_path / "in.parquet"
    pq.write_table(pa.table(columns), source)
    assert pq.read_table(predict(source, "o.parquet"), columns=[*columns]) == pq.read_table(source)
    row, _ = read_jsonl(predict(source, "o.jsonl"))
    assert (row["day"], row["price"], row["nested"]) == ("2024-02-01", "1.10", {"a": [1.5]})


def test_json_columns_get_the_parquet_type_that_holds_them(tmp_path):
    columns = {  # as given, and as written
        "text": (["x", 1], ["x", "1"]),
        "number": ([1, 2.5], [1.0, 2.5]),
        "long": ([1, 2**62 + 1], [1, 2**62 + 1]),
        "long or float": ([0.5, 2**62 + 1], ["0.5", str(2**62 + 1)]),
        "huge": ([1, 2**70], ["1", str(2**70)]),
        "flag": ([None, True], [None, True]),
        "choices": ([[], ["a"]], [[], ["a"]]),
        "nested": ([{"a": 1}, [None]], ['{"a": 1}', "[null]"]),
    }
    rows = [{name: values[i] for name, (values, _) in columns.items()} for i in range(2)]
    written = pq.read_table(predict(jsonl(tmp_path, rows), "o.parquet"), columns=[*columns])
    assert written.to_pydict() == {name: values for name, (_, values) in columns.items()}


def test_an_interrupted_run_leaves_the_earlier_file(tmp_path):
    source = jsonl(tmp_path, [{"text": "x"}])
    path = predict(source, "o.parquet")
    before, table = path.read_bytes(), open_table(source, TEXT)
    with (
        pytest.raises(KeyboardInterrupt),
        write_with_columns(path, table, prediction_columns()) as write,
    ):
        write(next(iter(table)), None, None, None)
        raise KeyboardInterrupt
    assert path.read_bytes() == before
    assert set(tmp_path.iterdir()) == {source, path}
    assert path.stat().st_mode == source.stat().st_mode


@pytest.mark.parametrize(
    ("name", "message"),
    [("o.xlsx", "must end in .csv"), ("gone/o.csv", "does not exist"), (".", "a folder")],
)
def test_a_bad_output_path_fails_early(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        check_output(tmp_path / name)


def test_json_lines_memory_is_flat(tmp_path):
    def peak(rows):
        source = jsonl(tmp_path, [{"text": "word " * 100}] * rows)
        tracemalloc.start()
        try:
            predict(source, "o.jsonl")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(2000) < peak(200) + 100_000


@quick
@given(st.lists(texts, min_size=1, max_size=5), st.sampled_from(["o.jsonl", "o.parquet"]))
def test_text_survives_a_round_trip(tmp_path, cells, name):
    path = predict(jsonl(tmp_path, [{"text": cell} for cell in cells]), name)
    assert [row.values["text"] for row in open_table(path, TEXT)] == cells


@quick
@given(
    st.lists(texts.filter(lambda text: "\ufeff" not in text), min_size=1, max_size=5),
    st.sampled_from(",;|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_what_a_csv_writer_saves_is_read_back(tmp_path, cells, separator, encoding):
    path, rows = tmp_path / "t.csv", [[str(index), cell] for index, cell in enumerate(cells)]
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=separator).writerows([["id", "text"], *rows])
    assert [list(row.values.values()) for row in open_table(path, TEXT)] == rows
