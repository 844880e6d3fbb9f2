import csv
import datetime

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fidicl_jax.data.tables import ReadOptions, as_text, open_table
from fidicl_jax.errors import FidiclWarning, InputError

pytestmark = pytest.mark.filterwarnings("error::fidicl_jax.errors.FidiclWarning")

TEXT = {"text": ("text", "input")}
LABEL = {"label": ("label", "target")}
CLEAN = 'text,label\n"Café, please",NA\nIt’s 5,01\n'
JSONL = '{"text": "Café, please", "label": "NA"}\n{"text": "It’s 5", "label": "01"}\n'
PAIRS = [("Café, please", "NA"), ("It’s 5", "01")]


@pytest.fixture
def read(tmp_path):
    def read(content, name="t.csv", limit=None, **options):
        path = tmp_path / name
        if isinstance(content, dict):
            book = openpyxl.Workbook()
            for title, rows in content.items():
                sheet = book.create_sheet(title)
                for row in rows:
                    sheet.append(row)
            book.save(path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return open_table(path, TEXT, LABEL, ReadOptions(**options), limit)

    return read


def pairs(table):
    roles = [role for role in ("text", "label") if role in table.found]
    return [tuple(as_text(row.values[table.found[role]]) for role in roles) for row in table]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("\n", "\n\n,\n  \n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"\ufeff{CLEAN}".encode("utf-16-be"),
        "text;label\nCafé, please;NA\nIt’s 5;01",
        "sep=:\ntext:label\nCafé, please:NA\nIt’s 5:01",
        " Input \tTARGET\nCafé, please\tNA\nIt’s 5\t01\n",
        'label, text\nNA, "Café, please"\n01, It’s 5\n',
    ],
)
def test_a_csv_as_people_save_it_reads_as_the_clean_one(read, content):
    table = read(content)
    assert pairs(table) == pairs(table) == PAIRS
    assert len(table) == len(table.columns) == 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode("cp1252"), "Windows-1252"),
        (f"Survey, 2024\n\n{CLEAN}", "line 3: taken as the header"),
        (f'"Best of 2024\n{CLEAN}', "line 2: taken as the header"),
        (f"```csv\n{CLEAN}```\n", "line 2: taken as the header"),
        (CLEAN.replace("It", "\ufefftext,label\nIt"), "line 3: skipped a row that repeats"),
    ],
)
def test_what_is_assumed_or_skipped_is_said_once(read, content, message):
    with pytest.warns(FidiclWarning, match=message) as caught:
        assert pairs(read(content)) == PAIRS
    assert len(caught) == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_json_lines_in_any_unicode_encoding(read, encoding):
    assert pairs(read(JSONL.replace("\n", "\r\n\r\n").encode(encoding), "t.jsonl")) == PAIRS


def test_options_say_what_a_file_cannot(read):
    assert pairs(read("text\nПривет".encode("cp1251"), encoding="cp1251")) == [("Привет",)]
    assert pairs(read(JSONL.encode("cp1252"), "t.json", encoding="cp1252")) == PAIRS
    assert pairs(read("text~label\na,b~c", separator="~")) == [("a,b", "c")]
    assert pairs(read('text\tlabel\n"a\tb', separator="tab", quoting=False)) == [('"a', "b")]


@pytest.mark.parametrize("content", [CLEAN, CLEAN[11:], "Café, please;NA\nIt’s 5;01"])
def test_given_columns(read, content):
    assert pairs(read(content, columns=("text", "label"))) == PAIRS


def test_a_single_column_keeps_commas_and_empty_texts(read):
    table = read('text\na, b; c\n\n""\n"d, ""e"""\ntext\n')
    assert pairs(table) == [("a, b; c",), ("",), ('d, "e"',), ("text",)]
    assert [row.where.split(", ")[-1] for row in table] == ["line 2", "line 4", "line 5", "line 6"]


def test_json_lines_have_the_union_of_keys(read):
    table = read('{"text": ""}\n{}\n{"id": [1], "text": null}\n', "t.jsonl")
    assert [row.values for row in table] == [{"text": "", "id": None}, {"text": None, "id": [1]}]


def test_blank_and_repeated_names_lose_nothing(read):
    [row] = read(",x,x,x_2,text,\n1,2,3,4,5,\n")
    assert row.values == {"column_1": "1", "x": "2", "x_3": "3", "x_2": "4", "text": "5"}


def test_odd_rows_are_kept_with_a_warning(read):
    with pytest.warns(FidiclWarning, match="line 2: only 1 of 2 cells"):
        assert pairs(read("text,label\na\n")) == [("a", "")]
    with pytest.warns(FidiclWarning, match="line 2: 'c' is under no name"):
        assert read("text,label,\na,b,c\n").columns == ("text", "label", "column_3")
    with pytest.warns(FidiclWarning, match="line 2: a quote joins 2 lines"):
        assert pairs(read('text\n"a\nb"\n', "t.tsv")) == [("a\nb",)]


def test_names_match_by_preference_and_across_word_gaps(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text("input,Review Text\na,b\n")
    assert open_table(path, {"text": ("review-text", "input")}).found == {"text": "Review Text"}
    assert open_table(path, {}).columns == ("input", "Review Text")


def test_limit_stops_before_a_bad_row(read):
    table = read(f"{CLEAN}a,b,c\n", limit=2)
    assert (len(table), pairs(table)) == (2, PAIRS)


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("t.csv", "", {}, "no rows"),
        ("t.csv", "text,label\n,\n", {}, "no rows"),
        ("t.csv", "body;label\na;b\n", {}, "found 'body', 'label'.*--text-column.*--columns"),
        ("t.csv", "text,Text\na,b\n", {}, "'text', 'Text' could each be"),
        ("t.csv", 'text,label\n"a\nb",c\nd, e,f\n', {}, "line 4: 'f' lies past"),
        ("t.csv", 'text,label\n"a,b\nc,d\n', {}, "line 2: a quote.*--no-quoting"),
        ("t.tsv", 'text\tlabel\n"a\tb\nc"\td\n', {}, "line 2: a quote joins.*--no-quoting"),
        ("t.csv", CLEAN.encode("utf-16-le"), {}, "--encoding"),
        ("t.csv", b"text\n\x81\xff\n", {}, "--encoding"),
        ("t.csv", b"\xef\xbb\xbftext\n\xe9\n", {}, "not valid utf-8"),
        ("t.csv", CLEAN, {"encoding": "ascii"}, "line 2: not valid ascii"),
        ("t.csv", CLEAN, {"encoding": "utf-9"}, "not a known text encoding"),
        ("t.csv", CLEAN, {"separator": "||"}, "one character"),
        ("t.csv", "a\nb\n", {"columns": ("id", "text")}, "do not have the 2 columns"),
        ("t.csv", CLEAN, {"columns": ("label", "text")}, "looks like a header"),
        ("t.jsonl", JSONL + "{oops", {}, "line 3: not valid JSON"),
        ("t.jsonl", JSONL.encode("cp1252"), {}, "line 1: .*--encoding"),
        ("t.json", '["a"]', {}, "not a JSON object.*--columns"),
        ("t.jsonl", '{"text": "\\ud83d"}', {}, "half of a character"),
        ("t.jsonl", '{"text": "a", "text": "b"}', {}, "'text' appears twice"),
        pytest.param("t.jsonl", "[" * 200_000, {}, "line 1: ", id="deep"),
        ("t.jsonl", '{"body": "a"}', {}, "found 'body'.*--text-column$"),
        ("t.xlsx", CLEAN, {}, "not a readable xlsx"),
        ("t.xlsx", {"a": [["text"], ["x"]], "b": [["text"], ["y"]]}, {}, "--sheet"),
        ("t.xlsx", {"a": [["text"], ["x"]]}, {"sheet": "b"}, "no sheet 'b'"),
        ("t.xlsx", {"a": []}, {}, "no rows"),
        ("t.parquet", CLEAN, {}, "not a readable Parquet"),
        ("t.pdf", CLEAN, {}, "unknown format"),
    ],
)
def test_bad_input_gets_one_line(read, name, content, options, message):
    with pytest.raises(InputError, match=message) as caught:
        read(content, name, **options)
    assert "\n" not in str(caught.value)


def test_a_missing_file(tmp_path):
    with pytest.raises(InputError, match="no such file"):
        open_table(tmp_path / "t.csv", TEXT)


def test_the_row_size_limit(read, tmp_path):
    assert pairs(read("text\n" + "a" * 200_000)) == [("a" * 200_000,)]
    long = "a" * 5_000_001
    pq.write_table(pa.table({"text": [long * 2]}), tmp_path / "big.parquet")
    for attempt in (
        lambda: read(f'text\n"{long}\n{long}"'),
        lambda: read(f'{{"text": "{long}{long}"}}', "t.jsonl"),
        lambda: open_table(tmp_path / "big.parquet", TEXT),
    ):
        with pytest.raises(InputError, match="at most 10,000,000 characters"):
            attempt()


def test_the_header_settles_the_sheet(read):
    rows = [[], [None, "Survey"], [None, "Text", "Label"], [None, "a", 1], [], [None, 2.5, True]]
    with pytest.warns(FidiclWarning, match="sheet 'data', row 3: taken as the header"):
        table = read({"notes": [["Read me"]], "data": rows}, "t.xlsx")
    assert pairs(table) == [("a", "1"), ("2.5", "true")]
    assert [row.where[-5:] for row in table] == ["row 4", "row 6"]


def test_a_chosen_sheet_with_no_header(read):
    book = {"a": [["x", "y"]], "Test": [["p", "q"]]}
    assert pairs(read(book, "t.xlsx", sheet="test", columns=("text", "label"))) == [("p", "q")]


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (None, ""),
        (float("nan"), ""),
        (1.0, "1"),
        (np.float32(2), "2"),
        (1e300, "1e+300"),
        (np.True_, "true"),
        (" null ", " null "),
        ("é".encode(), "é"),
        (["é", 1], '["é", 1]'),
        (datetime.date(2024, 2, 1), "2024-02-01"),
    ],
)
def test_as_text(value, text):
    assert as_text(value) == text


@pytest.mark.parametrize(
    ("name", "text", "label", "rows", "labels"),
    [
        ("banking77_test.csv", "text", "category", 3080, 77),
        ("sofmattress_train.csv", "sentence", "label", 328, 21),
        ("logical_fallacy_edu_dev.csv", "source_article", "updated_label", 300, 13),
    ],
)
def test_published_files(data_dir, name, text, label, rows, labels):
    table = open_table(data_dir / "user_files" / name, {"text": (text,), "label": (label,)})
    assert len(table) == rows
    assert len({label for _, label in pairs(table)}) == labels


def test_a_published_file_with_no_header_and_no_quoting(data_dir):
    path, columns = data_dir / "user_files/poem_sentiment_train.tsv", ("id", "text", "label")
    with pytest.raises(InputError, match=r"--columns.*--no-quoting"):
        open_table(path, TEXT | LABEL)
    with pytest.raises(InputError, match="--no-quoting"):
        open_table(path, TEXT | LABEL, options=ReadOptions(columns=columns))
    table = open_table(path, TEXT | LABEL, options=ReadOptions(columns=columns, quoting=False))
    assert len(table) == 892
    assert {label for _, label in pairs(table)} == {"-1", "0", "1", "2"}


def test_a_long_cell_is_read_without_changing_the_csv_modules_limit(tmp_path):
    limit = csv.field_size_limit(1000)
    try:
        (tmp_path / "long.csv").write_text(f"id,text\n1,{'a' * 200_000}\n")
        [row] = open_table(tmp_path / "long.csv", {"text": ["text"]})
        assert (len(row.values["text"]), csv.field_size_limit()) == (200_000, 1000)
    finally:
        csv.field_size_limit(limit)
