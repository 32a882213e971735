"""The readers, on files as people and their programs save them."""

import csv
import gzip
import io
import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slimecp.data.files import read_rows, row
from slimecp.errors import UsageError

ROWS = [{"input": "a\u2028b, é;\nc", "label": "012"}, {"input": 'say "hi"', "label": "1.50"}]
LINES = "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in ROWS)


def table(rows, delimiter=","):
    text = io.StringIO()
    writer = csv.DictWriter(text, ["input", "label"], delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def read(folder, name, content, suffix=""):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return [each.values for each in read_rows(f"{folder / name}{suffix}", "input", ["input", "label"])]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES),
        ("a.JSONL", "\n" + LINES.replace("}\n", "}\r\n \r\n").rstrip()),
        ("a.jsonl", LINES.encode("utf-8-sig")),
        ("a.jsonl", LINES.encode("utf-16")),
        ("a.jsonl", LINES.encode("utf-16-be")),
        ("a.jsonl", LINES.encode("utf-32")),
        ("a.jsonl.GZ", gzip.compress(LINES.encode("utf-16"))),
        ("a.jsonl", json.dumps(ROWS)),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.json", LINES),
        ("a.csv", table(ROWS)),
        ("a.Csv", table(ROWS, ";").encode("utf-8-sig")),
        ("a.csv", "Results, input by Ann\r\n,\r\n" + table(ROWS) + ",\r\n\r\n"),
        ("a.csv", "sep=;\n" + table(ROWS[:1], ";") + table(ROWS[1:], ";")),
        ("a.csv", "Input\n" + table(ROWS).replace("input,label", "INPUT, Label ")),
        ("a.tsv", table(ROWS, "\t").encode("utf-16")),
    ],
    ids=lambda value: value if len(value) < 12 else "",
)
def test_every_form_gives_the_same_rows(tmp_path, name, content):
    assert read(tmp_path, name, content) == ROWS


def test_numbers_keep_their_type_and_size(tmp_path):
    assert read(tmp_path, "a.jsonl", f'{{"label": {10**30 + 1}}}') == [{"label": 10**30 + 1}]


@pytest.mark.parametrize("bounds", ["1:3", ":2", "3:", "-2:", ":-1", "-4:2", ":", "4:2"])
def test_slices_are_pythons(tmp_path, bounds):
    rows = [{"input": number} for number in range(5)]
    expected = rows[slice(*(int(bound) if bound else None for bound in bounds.split(":")))]
    assert read(tmp_path, "a.json", json.dumps(rows), f"@[{bounds}]") == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "", "is not a .jsonl"),
        ("a.jsonl", '{"a": 1}\n\n{"a": "cut', r"a.jsonl, row 2 \(line 3\): not valid JSON: Unterminated string"),
        ("a.jsonl", '{"a": 1}\n"text"', "row 2: expected a JSON object"),
        ("a.jsonl", b'{"a": 1}\n{"a": "\xe9"}', "line 2: byte 0xe9 is not valid utf-8"),
        ("a.csv", b"input\n" + "\u00e9\n".encode() * 9000 + b"\xe9\n", "line 9002: byte 0xe9 is not valid utf-8"),
        ("a.jsonl", LINES.encode("utf-16") + b"\x00", "not valid utf-16.*save the file as UTF-8"),
        ("a.jsonl", r'{"a": "\sqrt2"}', "a backslash, as in LaTeX, is written twice"),
        ("a.jsonl", '{"a":' + "[" * 100 + "]" * 100 + "}", "row 1: nested more than the limit"),
        ("a.jsonl", '{"a":' + "[" * 100_000, "row 1: nested more than the limit"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-12], "cannot be read"),
        ("a.json", '[\n{"a": 1},\n{"a": }]', r"row 2 \(line 3\): not valid JSON"),
        ("a.json", '[{"a": 1}', "ends before the array's closing"),
        ("a.json", '[{"a": 1} {"a": 2}]', "a comma is missing"),
        ("a.json", '[{"a": 1}] x', "unexpected 'x'"),
        ("a.csv", "Title\nquestion;answer\na;b", "no header row has a column 'input'; .* 'question', 'answer'"),
        ("a.csv", "input,label\na,1\nb, c,2", r"row 2 \(line 3\): 3 cells under 2"),
        ("a.csv", 'input,label\n"open,1\nb,2', r"row 1 \(line 2\): unexpected end of data"),
        ("a.csv", "input,label,label\na,1,2", "more than one column named 'label'"),
        ("a.parquet", "not parquet", "cannot be read as Parquet"),
    ],
    ids=lambda value: value if len(value) < 40 else "",
)
def test_a_broken_file_is_named_with_its_row(tmp_path, name, content, message):
    with pytest.raises(UsageError, match=message):
        read(tmp_path, name, content)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_an_oversize_row_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(row, "MAX_ROW_CHARACTERS", 100)
    with pytest.raises(UsageError, match="longer than the limit of 100 characters"):
        read(tmp_path, name, json.dumps({"input": "x" * 1000}))


_TEXT = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\r\ufeff"), max_size=12)
_ROWS = st.lists(st.fixed_dictionaries({"input": _TEXT.map("q{}".format), "label": _TEXT}), min_size=1, max_size=6)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(_ROWS, st.sampled_from(",;\t"), st.sampled_from(["utf-8", "utf-16"]), st.booleans())
def test_any_text_survives_every_format(tmp_path_factory, rows, delimiter, encoding, escaped):
    folder = tmp_path_factory.mktemp("rows")
    lines = "\r\n".join(json.dumps(each, ensure_ascii=escaped) for each in rows)
    parquet = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([each | {"unused": 1} for each in rows]), parquet)
    assert read(folder, "a.jsonl", lines.encode(encoding)) == rows
    assert read(folder, "a.csv", table(rows, delimiter).encode(encoding)) == rows
    assert read(folder, "a.parquet", parquet.getvalue()) == rows
    assert read(folder, "a.json", json.dumps(rows, ensure_ascii=escaped, indent=1).encode(encoding)) == rows
