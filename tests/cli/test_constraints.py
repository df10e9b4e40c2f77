"""`jaxformers generate` with `--json-schema`, `--regex` and `--choices`."""

import json
import re

import pytest

from jaxformers.cli import main

SCHEMA = json.dumps(
    {"type": "object", "properties": {"caf\xe9": {"type": "boolean"}}, "required": ["caf\xe9"]}, ensure_ascii=False
)


@pytest.fixture
def generate(checkpoint, capsys):
    def run(*flags):
        capsys.readouterr()
        return main(["generate", "--model", str(checkpoint("llama").folder), *map(str, flags)]), *capsys.readouterr()

    return run


def test_a_constrained_text_is_printed_alone(generate):
    assert re.fullmatch(r"\d{3}\n", generate("a", "--regex", r"\d{3}")[1])
    assert generate("a", "--choices", "yes, no")[1] in ("yes\n", "no\n")
    assert list(json.loads(generate("a", "--json-schema", SCHEMA)[1])) == ["caf\xe9"]


def test_a_schema_from_a_file_gives_each_record_its_value(generate, tmp_path):
    (tmp_path / "schema.json").write_text(SCHEMA, "utf-8-sig")
    (tmp_path / "prompts.txt").write_text("a\nb\n")
    status, out, _ = generate("--file", tmp_path / "prompts.txt", "--json-schema", tmp_path / "schema.json")
    records = list(map(json.loads, out.splitlines()))
    assert status == 0 and len(records) == 2 and all(one["parsed"] == json.loads(one["text"]) for one in records)


@pytest.mark.parametrize(
    ("schema", "said"), [("{", "one JSON object"), ("absent.json", "absent.json"), ('{"not": {}}', '"not"')]
)
def test_a_bad_schema_gives_one_line(generate, schema, said):
    status, out, err = generate("a", "--json-schema", schema)
    assert (status, out, len(err.splitlines())) == (1, "", 1) and said in err
