import json

import jaxformers as jf
from jaxformers.cli import main
from tests.resources import needs_pytorch

pytestmark = needs_pytorch


def test_the_table_and_the_status(checkpoint, capsys):
    assert main(["parity", str(checkpoint("gpt2").folder), "--text", "the cat"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line[:10].strip() for line in lines[1:]] == ["embeddings", "layer 0", "layer 1", "logits", "Passed: al"]


def test_a_converted_folder_as_json(checkpoint, tmp_path, capsys):
    source, converted, texts = str(checkpoint("gpt2").folder), str(tmp_path / "out"), tmp_path / "texts.csv"
    texts.write_text("id,text\n1,the cat\n")
    jf.save(jf.load(source, config={"activation_function": "relu"}), converted)
    assert main(["parity", converted]) == 1
    assert "--reference" in capsys.readouterr().err
    assert main(["parity", converted, "--reference", source, "--json", "--texts", str(texts)]) == 1
    report = json.loads(capsys.readouterr().out)
    assert (report["passed"], report["first_failure"], report["tolerance"]) == (False, "layer 0", 1e-3)
    assert report["differences"][0]["max_error"] < 1e-6 < 1e-3 < report["differences"][1]["max_error"]
