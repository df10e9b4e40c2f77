"""The StableHLO form that takes its weights as an argument, and weights that a type cannot hold."""

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxformers as jf
from jaxformers.cli import main
from jaxformers.models.weights import with_weights
from tests import tiny


@pytest.mark.sweep(but="float32")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_a_program_in_a_folder_holds_no_weights(checkpoint, tmp_path, dtype):
    original, folder = checkpoint("gpt2")
    out = tmp_path / "out"
    jf.export(jf.load(folder, dtype=dtype), out, "stablehlo-folder", tokenizer=jf.load_tokenizer(folder))
    program = jax.export.deserialize(bytearray((out / "program.stablehlo").read_bytes()))
    weights = load_file(out / "weights.safetensors")
    ids, mask = np.int32(tiny.pad(tiny.random_rows([9, 1, 5])))
    expected, run = tiny.torch_outputs(original, ids, mask)["logits"][mask == 1], jax.jit(program.call)
    logits = run(weights, ids, mask)["logits"][mask == 1]
    assert tiny.cosines(logits, expected).min() > 0.99
    if dtype == "float32":
        tiny.assert_close(logits, expected)
    assert not run({name: 0 * x for name, x in weights.items()}, ids, mask)["logits"].any()
    assert (out / "vocab.json").exists()


def test_convert_checks_and_replaces_such_a_folder(checkpoint, tmp_path):
    command = ["convert", str(checkpoint("gpt2").folder), "-o", str(tmp_path / "out"), "--format", "stablehlo-folder"]
    assert main(command) == 0 and main([*command, "--overwrite"]) == 0


def test_a_program_for_long_rows_works_in_blocks_at_any_length(checkpoint, tmp_path):
    original, folder = checkpoint("gpt2", n_positions=1100, n_layer=1)
    jf.export(jf.load(folder), tmp_path / "program", "stablehlo")
    program = jax.export.deserialize(bytearray((tmp_path / "program").read_bytes()))
    for length in (3, 130):
        ids = np.int32(tiny.random_rows([length]))
        tiny.assert_close(program.call(ids, np.ones_like(ids))["logits"], tiny.torch_outputs(original, ids)["logits"])


def test_a_weight_that_overflows_float16_is_named(checkpoint, tmp_path, capsys):
    folder = checkpoint("gpt2").folder
    tensors = load_file(folder / "model.safetensors")
    tensors["transformer.h.1.mlp.c_fc.weight"][2, 3] = -70000
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_bytes((folder / "config.json").read_bytes())
    with pytest.raises(jf.CheckpointError, match=r"h\.1\.mlp\.c_fc\.weight holds a value of size 70000.*bfloat16"):
        jf.load(tmp_path, dtype="float16")
    with pytest.raises(jf.CheckpointError, match=r"blocks\.1\.feed_forward\.up\.weight holds"):
        jf.Generator(jf.load(tmp_path, dtype="bfloat16"), dtype="float16")
    assert main(["convert", str(tmp_path), "-o", str(tmp_path / "out"), "--dtype", "float16"]) == 1
    assert "blocks.1.feed_forward.up.weight holds" in capsys.readouterr().err

    adapted = jf.training.add_lora(jf.load(folder, dtype="float16"), key=jax.random.key(0), layers="1.attention.out")
    huge = {name: weight + 1e3 for name, weight in jf.training.trainable(adapted).items()}
    with pytest.raises(jf.CheckpointError, match=r"blocks\.1\.attention\.out\.weight holds"):
        jf.training.merge_lora(with_weights(adapted, huge))
