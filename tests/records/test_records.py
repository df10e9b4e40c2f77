import gzip
import io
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
        ("gaps.csv", CSV.replace("3,", ",\n\n3,") + ",\n", {}),
        ("headless.csv", CSV.removeprefix("id,text\n"), {"columns": ["2"]}),
        ("semicolons.csv", 'id;text\n1;café, noir\n2;"say ""hi""\nagain"\n3;\n4;last\n', {}),
        ("single.csv", 'text\n"café, noir"\n"say ""hi""\nagain"\n""\n\nlast\n', {}),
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


def test_blank_lines_keep_their_rows(read, notes):
    content = "a\u2028b\r\n\r\n c\n\n\n"
    assert read("a.txt", content, skip_empty=True) == ["a\u2028b", " c"]
    assert not notes
    assert read("a.txt", content) == ["a\u2028b", "", " c"]
    assert len(notes) == 1
    assert "line 2" in notes[0]
    assert "--skip-empty" in notes[0]


def test_quotes_in_an_unquoted_tsv_are_text(read):
    texts = ['" open', "plain", 'close "', '"Hi" he said', '" never closed', "end"]
    assert read("a.tsv", "id\ttext\n" + "".join(f"1\t{text}\n" for text in texts)) == texts


def test_pairs(read):
    assert read("a.csv", "b,a\n1,2\n", columns=["a", "b"]) == [("2", "1")]
    assert read("a.jsonl", '{"sentence1": "x", "sentence2": 1.50}', columns=[None, None]) == [("x", "1.50")]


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
        ("a.csv", CSV + "broken\n", {}, "line 7: 1 cells"),
        ("a.csv", CSV + '5,"open\n6,b\n', {}, "line 7: a quoted cell"),
        ("a.jsonl", JSONL + "{oops}\n", {}, "line 5 is not valid JSON"),
        ("a.jsonl", '{"body": "a", "id": 1}', {}, "line 1 has no key 'text'.*'body', 'id'"),
        ("a.jsonl", '{"text": ["a"]}', {}, "line 1 holds a list"),
        ("a.jsonl", '{"text": "\\ud83d"}', {}, "half of a character"),
        ("a.json", '[{"text": "a"}]', {}, "one record on each line"),
        ("a.jsonl", "[" * 100_000, {}, "limit of 200 levels"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_messages_name_the_cause(read, name, content, options, message):
    with pytest.raises(InputError, match=message):
        read(name, content, **options)


@pytest.mark.parametrize(("name", "content"), [("a.txt", "a\n" + "x" * 101), ("a.csv", 'text\n"' + "x\n" * 99)])
def test_the_size_limit(read, name, content, monkeypatch):
    monkeypatch.setattr(streams, "MAX_RECORD_CHARACTERS", 100)
    assert read("fits.txt", "x" * 100 + "\r\n") == ["x" * 100]
    with pytest.raises(InputError, match="line 2: .* limit of 100 characters"):
        read(name, content)
