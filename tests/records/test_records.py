import csv
import gzip
import io
import json
import random
import sys

import pytest

from jaxformers.errors import InputError
from jaxformers.records import streams
from jaxformers.records.records import read_records

TEXTS = ["café, noir", 'say "hi"\nagain', "", "last"]
CSV = 'id,text\n1,"café, noir"\n2,"say ""hi""\nagain"\n3,\n4,last\n'
JSONL = '{"text": "café, noir"}\n{"text": "say \\"hi\\"\\nagain"}\n{"text": null}\n{"text": "last"}\n'


@pytest.fixture
def notes():
    return []


@pytest.fixture
def read(tmp_path, notes):
    def read(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        rows = read_records(tmp_path / name, note=notes.append, **options)
        return [row[0] if len(row) == 1 else row for row in rows]

    return read


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("clean.csv", CSV, {}),
        ("mark.csv", "\ufeff" + CSV, {"encoding": "utf8"}),
        ("windows.CSV", CSV.replace("\n", "\r\n"), {}),
        ("unended.csv", CSV.rstrip(), {}),
        ("zipped.csv.gz", gzip.compress(CSV.encode(), mtime=0), {}),
        ("wide.csv", CSV.encode("utf-16"), {"encoding": "utf-16"}),
        ("old.csv", CSV.encode("cp1252"), {"encoding": "cp1252"}),
        ("header.csv", CSV.replace("id,text", "ID, Text "), {"columns": ["text"]}),
        ("spaced.csv", 'id, text\n1, "café, noir"\n2, "say ""hi""\nagain"\n3, \n4, last\n', {}),
        ("title.csv", "Reviews of 2024,\n\n" + CSV, {}),
        ("comma-title.csv", "Reviews, March 2024\n" + CSV, {}),
        ("long-title.csv", '"Best" reviews, by month, 2024\nSource,shop\n' + CSV, {}),
        ("gaps.csv", CSV.replace("3,", ",\n\n3,") + ",\n", {}),
        ("headless.csv", CSV.removeprefix("id,text\n"), {"columns": ["2"]}),
        ("semicolons.csv", 'id;text\n1;café, noir\n2;"say ""hi""\nagain"\n3;\n4;last\n', {}),
        ("single.csv", 'text\n"café, noir"\n"say ""hi""\nagain"\n""\nlast\n', {}),
        ("single-blank.csv", 'text\n"café, noir"\n"say ""hi""\nagain"\n\nlast\n', {}),
        ("single-headless.csv", '"café, noir"\n"say ""hi""\nagain"\n\nlast\n', {"columns": ["1"]}),
        ("headless-semicolons.csv", '1;café, noir\n2;"say ""hi""\nagain"\n3;\n4;last\n', {"columns": ["2"]}),
        ("middle.tsv", 'id\ttext\tn\n1\tcafé, noir\t0\n2\t"say ""hi""\nagain"\t0\n3\t\t0\n4\tlast\t0\n', {}),
        ("strings.json", json.dumps(TEXTS), {}),
        ("objects.json", json.dumps([{"text": text or None} for text in TEXTS], indent=2), {}),
        ("lists.json", json.dumps([[0, text] for text in TEXTS]), {"columns": ["2"]}),
        ("array.jsonl", "\n" + json.dumps(TEXTS) + "\n\n", {}),
        ("lines.json", JSONL, {}),
        ("lines-of-lists.json", "".join(json.dumps([0, text]) + "\n" for text in TEXTS), {"columns": ["2"]}),
        ("tabs.tsv", 'id\ttext\n1\tcafé, noir\n2\t"say ""hi""\nagain"\n3\t\n4\tlast\n', {}),
        ("misnamed.txt", CSV, {"format": "csv"}),
        ("clean.jsonl", JSONL, {}),
        ("gaps.jsonl", "\ufeff" + JSONL.replace("}\n", "}\r\n\r\n").replace("text", "Text"), {}),
        ("zipped.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0), {}),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_forms_of_one_file(read, name, content, options):
    assert read(name, content, **options) == TEXTS


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("names", [["text"], ["text", "id"], ["id", "text", "note"]])
def test_what_the_csv_module_writes_is_read_back(read, delimiter, names):
    rng = random.Random(0)
    texts = ["x" + "".join(rng.choices(['"', "\n", ",", ";", "|", " ", "a"], k=rng.randrange(6))) for _ in range(300)]
    stream = io.StringIO()
    writer = csv.DictWriter(stream, names, restval="0", delimiter=delimiter)
    writer.writeheader()
    writer.writerows({"text": text} for text in texts)
    if len(names) == 1 and delimiter in ";|":  # One name shows no delimiter, so a bare comma is one cell too many.
        with pytest.raises(InputError, match="cells, but line 1 has 1"):
            read("a.csv", stream.getvalue())
    else:
        assert read("a.tsv" if delimiter == "\t" else "a.csv", stream.getvalue()) == texts


@pytest.mark.parametrize(
    ("name", "content", "place"),
    [
        ("a.txt", "a\u2028b\r\n\r\n c\n", "line 2"),
        ("a.csv", "text\na\u2028b\n\n c\n", "line 3"),
        ("a.tsv", "id\ttext\n1\ta\u2028b\n2\t\n3\t c\n", "line 3"),
        ("a.json", '["a\u2028b", null, " c"]', "item 2"),
    ],
)
def test_an_empty_text_keeps_its_row_or_is_named(read, notes, name, content, place):
    assert read(name, content) == ["a\u2028b", "", " c"]
    assert read(name, content, skip_empty=True) == ["a\u2028b", " c"]
    kept, dropped = notes
    assert f"{place} has no text" in kept and "--skip-empty" in kept
    assert "left out 1 empty" in dropped and dropped.endswith(f"{place}.")


@pytest.mark.parametrize(
    ("name", "content", "lines"),
    [
        ("a.txt", "a\nb\n\n \n", "3, 4"),
        ("a.csv", "text\na\nb\n\n\n", "4, 5"),
        ("a.csv", "id,text\n1,a\n\n,\n2,b\n,\n", "3, 4, 6"),
        ("a.jsonl", '\n"a"\n\n"b"\n', "1, 3"),
        ("a.jsonl", '"a"\n"b"\n' + "\n" * 150, ", ".join(map(str, range(3, 103))) + " and 50 more"),
    ],
    ids=["text", "one-column", "table", "json-lines", "many"],
)
def test_rows_that_are_no_records_are_named(read, notes, name, content, lines):
    assert read(name, content) == ["a", "b"]
    assert len(notes) == 1 and notes[0].endswith(f"lines {lines}.")


@pytest.mark.parametrize(
    "texts",
    [
        ['" open', "plain", 'close "', '"Hi" he said', '" never closed', "end"],
        ['"Hi" he said', '"whole"'],
        ['" never closed', "end"],
    ],
)
def test_quotes_in_an_unquoted_tsv_are_text(read, notes, texts):
    assert read("a.tsv", "id\ttext\n" + "".join(f"1\t{text}\n" for text in texts)) == texts
    assert len(notes) == 1 and "line 2" in notes[0]


def test_a_tsv_is_read_one_way_from_start_to_end(read):
    texts = ['"Yes"', *["plain"] * 5000, '"No," she said.', '"Yes"']
    assert read("a.tsv", "id\ttext\n" + "".join(f"1\t{text}\n" for text in texts)) == texts
    with pytest.raises(InputError, match="line 4: a quoted cell is malformed"):
        read("a.tsv", 'id\ttext\n1\t"two\nlines"\n2\t"No," she said.\n')


def test_a_tsv_without_a_header_is_split_at_tabs_only(read):
    assert read("a.tsv", "a, b\nc, d\n", columns=["1"]) == ["a, b", "c, d"]
    assert read("a.tsv", '" a, b\t0\nc, d\t1\n', columns=["1"]) == ['" a, b', "c, d"]


def test_a_text_that_looks_like_another_header_is_a_text(read):
    assert read("a.csv", "id,text\n1,image; text; sound\n") == ["image; text; sound"]


def test_quotes_do_not_join_two_cells_of_an_unquoted_tsv(read):
    assert read("a.tsv", 'a\tb\n" one\ttwo "\n', columns=["a", "b"]) == [('" one', 'two "')]


@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl", "a.txt.gz"])
def test_a_byte_that_is_not_utf8_is_reported_with_its_line(read, tmp_path, name, end):
    content = (b'"text"' + end) * 5000 + b'"caf\xe9"' + end
    message = "not UTF-8 text: line 5001 has the byte 0xE9"
    with pytest.raises(InputError, match=message):
        read(name, gzip.compress(content) if name.endswith(".gz") else content)
    with pytest.raises(InputError, match=message), streams.open_text(tmp_path / name) as text:
        list(iter(lambda: text.read(999), ""))


def test_pairs(read):
    assert read("a.csv", "b,a\n1,2\n", columns=["a", "b"]) == [("2", "1")]
    assert read("a.jsonl", '{"sentence1": "x", "sentence2": 1.50}', columns=[None, None]) == [("x", "1.50")]
    assert read("a.jsonl", '["x", "y"]', columns=["1", "2"]) == [("x", "y")]
    assert read("a.json", '[{"question": "x", "context": "y"}]', columns=[None, None]) == [("x", "y")]


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl"])
def test_an_empty_file_has_no_records(read, name):
    assert read(name, "") == []


def test_standard_input_stays_open(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(CSV.encode())))
    assert [text for (text,) in read_records("-", format="csv", note=print)] == TEXTS
    assert not sys.stdin.closed


def test_long_cells_and_brackets_in_strings_are_fine(read):
    assert read("a.csv", f'text\n"{"x" * 200_000}"\n') == ["x" * 200_000]
    assert read("a.jsonl", '{"text": "' + "[" * 999 + '"}') == ["[" * 999]


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.txt", "café".encode("cp1252"), {}, "a.txt is not UTF-8 .*--encoding"),
        ("a.txt", "cafe".encode("utf-16-le"), {}, "NUL .*--encoding"),
        ("a.txt", "a", {"encoding": "rot13"}, "'rot13' is not a text encoding"),
        ("a.txt", "a", {"columns": ["text"]}, "plain text.*--format"),
        ("a.txt.gz", gzip.compress(b"abc" * 99, mtime=0)[:-9], {}, "not a whole gzip file"),
        ("a.xlsx", "PK", {}, "Save it as"),
        ("a.csv", "id;review\n1;a\n", {}, "no column 'text'.*Found: 'id', 'review'"),
        ("a.csv", "1,good\n2,bad\n", {}, "number from 1 if the file has no header"),
        ("a.csv", "1,good\n2,bad\n", {"columns": ["3"]}, "no column 3"),
        ("a.csv", "1,good\n2,text\n3,bad\n", {}, "no column 'text'"),
        ("a.csv", "text,text\na,b\n", {}, "two columns are named 'text'"),
        ("a.csv", CSV + "5,one, two\n", {}, "line 7: 3 cells, but line 1 has 2"),
        ("a.csv", "id,text,note\n1,Hello, world,\n", {}, "line 2: 4 cells, but line 1 has 3"),
        ("a.csv", "text\nHello,\n", {}, "line 2: 2 cells, but line 1 has 1"),
        ("a.csv", "id,text,\n1,a\n2,Hello, world\n", {}, "line 2: 2 cells, but line 1 has 3"),
        ("a.tsv", "1\ta\n2\tb\t\n", {"columns": ["2"]}, "line 2: 3 cells, but line 1 has 2"),
        ("a.csv", "```csv\ntext\na\n```\n", {}, "code fence"),
        ("a.csv", CSV + "broken\n", {}, "line 7: 1 cells"),
        ("a.csv", CSV + '5,"open\n6,b\n', {}, "line 7: a quoted cell"),
        ("a.jsonl", JSONL + "{oops}\n", {}, "line 5 is not valid JSON"),
        ("a.jsonl", '{"body": "a", "id": 1}', {}, "line 1 has no key 'text'.*'body', 'id'"),
        ("a.jsonl", '{"text": ["a"]}', {}, "line 1 holds a list"),
        ("a.jsonl", '{"text": "\\ud83d"}', {}, "half of a character"),
        ("a.json", '["a", "b"]', {"columns": ["1"]}, "item 1 is a single value.*Leave out --column"),
        ("a.json", '[{"text": "a"}, {"id": 2}]', {}, "item 2 has no key 'text'"),
        ("a.json", '[\n"a",\n"b"\n"c"]', {}, "line 4 is not valid JSON"),
        ("a.jsonl", '["a"]\n["b"]\n', {}, "line 1 is a list of 1.*--column"),
        ("a.jsonl", "[" * 100_000, {}, "limit of 200 levels"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_messages_name_the_cause(read, name, content, options, message):
    with pytest.raises(InputError, match=message):
        read(name, content, **options)


@pytest.mark.parametrize(
    ("name", "content", "line"),
    [("a.txt", "a\n" + "x" * 101, 2), ("a.csv", 'text\n"' + "x\n" * 99, 2), ("a.json", "[" + "1,\n" * 99 + "1]", 1)],
    ids=["line", "cell", "array"],
)
def test_the_size_limit(read, name, content, line, monkeypatch):
    monkeypatch.setattr(streams, "MAX_RECORD_CHARACTERS", 100)
    assert read("fits.txt", "x" * 100 + "\r\n") == ["x" * 100]
    with pytest.raises(InputError, match=f"line {line}: .* limit of 100 characters"):
        read(name, content)
