"""Calling, loading and writing T5, BART and Marian, where they differ from models of one stack."""

import json
import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxformers as jf
from jaxformers.checkpoints.writing.stablehlo import input_names, run_exported
from jaxformers.kernels.positions import distance_buckets
from tests import tiny
from tests.answers import recorded
from tests.resources import reference

IDS, MASK = tiny.pad(tiny.random_rows([20, 3]))
TARGET_IDS, TARGET_MASK = tiny.pad(tiny.random_rows([4, 15], seed=1))
TARGETS = {"decoder_input_ids": TARGET_IDS, "decoder_attention_mask": TARGET_MASK}
REAL = TARGET_MASK == 1


def edited(checkpoint, folder, change, **config):
    """A copy of a checkpoint, with `change(tensors)` in place of its tensors."""
    shutil.copytree(checkpoint.folder, folder, dirs_exist_ok=True)
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})
    keys = json.loads((folder / "config.json").read_text()) | config
    (folder / "config.json").write_text(json.dumps({key: value for key, value in keys.items() if value != "absent"}))
    return folder


def without(*starts):
    return lambda tensors: {name: value for name, value in tensors.items() if not name.startswith(starts)}


def logits_in_transformers(folder):
    model = reference("transformers").AutoModelForSeq2SeqLM.from_pretrained(folder)
    return tiny.torch_outputs(model, IDS, MASK, **TARGETS)["logits"][REAL]


@pytest.mark.sweep(but="t5$|bart")
@pytest.mark.parametrize("family", tiny.ENCODER_DECODERS)
def test_sources_and_targets_of_unlike_lengths(checkpoint, family):
    original, folder = checkpoint(family)
    out, expected = jf.load(folder)(IDS, MASK, **TARGETS), tiny.torch_outputs(original, IDS, MASK, **TARGETS)
    tiny.assert_close(out.logits[REAL], expected["logits"][REAL], 1e-4)
    encoded = expected["encoder_last_hidden_state"] * MASK[..., None]
    tiny.assert_close(out.encoder_last_hidden_state, encoded, 1e-4)
    encoder = jf.load(folder, head="encoder")
    assert encoder.decoder is None
    tiny.assert_close(encoder(IDS, MASK).last_hidden_state, encoded, 1e-4)


@recorded
def buckets_in_transformers(count, reach, causal):
    bucket = reference("transformers").models.t5.modeling_t5.T5Attention._relative_position_bucket
    return bucket(-reference("torch").arange(-reach, reach + 1), not causal, count, reach).numpy()


@pytest.mark.parametrize(("count", "reach"), [(32, 128), (32, 64), (64, 256), (8, 12), (16, 1000)])
def test_each_distance_has_transformers_bucket(count, reach):
    for causal in (False, True):
        seen = slice(reach * causal, None)
        expected = buckets_in_transformers(count, reach, causal)
        np.testing.assert_array_equal(distance_buckets(count, reach, causal)[seen], expected[seen])


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("t5", {"tie_word_embeddings": False, "scale_decoder_outputs": "absent"}),  # Flan-T5, as published.
        ("t5", {"scale_decoder_outputs": False}),  # As transformers 5 saves it again.
        ("mt5", {}),
    ],
)
def test_an_output_table_of_its_own(checkpoint, tmp_path, family, config):
    table = {"lm_head.weight": tiny.draw("table", (tiny.VOCAB, tiny.WIDTH))}
    folder = edited(checkpoint(family), tmp_path / "source", lambda tensors: tensors | table, **config)
    model, expected = jf.load(folder), logits_in_transformers(folder)
    jf.save(model, tmp_path / "saved")
    tiny.assert_close(jf.load(tmp_path / "saved")(IDS, MASK, **TARGETS).logits[REAL], expected, 1e-4)
    jf.export(model, tmp_path / "exported")
    tiny.assert_close(logits_in_transformers(tmp_path / "exported"), expected, 1e-6)


def test_bart_with_no_output_bias_and_with_copies_of_its_table(checkpoint, tmp_path):
    def as_published(tensors):
        tensors["model.decoder.embed_tokens.weight"] = tensors.pop("model.shared.weight")
        return without("final_logits_bias")(tensors)

    original, _ = bart = checkpoint("bart")
    bias = tiny.draw("bias", (1, tiny.VOCAB))
    expected = tiny.torch_outputs(original, IDS, MASK, **TARGETS)["logits"][REAL] - bias
    folder = edited(bart, tmp_path, as_published, architectures=["BartModel"])
    tiny.assert_close(jf.load(folder, head="seq2seq-lm")(IDS, MASK, **TARGETS).logits[REAL], expected, 1e-4)
    other = {"model.encoder.embed_tokens.weight": tiny.draw("table", (tiny.VOCAB, tiny.WIDTH))}
    with pytest.raises(jf.CheckpointError, match="should be one but differ"):
        jf.load(edited(bart, tmp_path, lambda tensors: tensors | other))


def test_a_file_with_only_the_encoder(checkpoint, tmp_path):
    original, _ = t5 = checkpoint("t5")
    expected = tiny.torch_outputs(original, IDS, MASK, **TARGETS)["encoder_last_hidden_state"][0]
    folder = edited(t5, tmp_path, without("decoder."))
    assert jf.load(folder).head_name == jf.load(folder, head=None).head_name == "encoder"
    tiny.assert_close(jf.Embedder(folder, pooling="mean").embed([IDS[0].tolist()])[0], expected.mean(0), 1e-4)
    with pytest.raises(jf.CheckpointError, match="holds an encoder alone"):
        jf.load(folder, head="seq2seq-lm")


def test_sentence_t5(checkpoint, tmp_path):
    library = reference("sentence_transformers")
    original = library.SentenceTransformer(str(checkpoint("t5").folder), device="cpu")
    original.save(str(tmp_path / "source"))
    texts, embedder = ["the cat", "a b, c"], jf.Embedder(tmp_path / "source")
    tiny.assert_close(embedder.embed(texts), original.encode(texts), 1e-4)
    jf.export(embedder.model, tmp_path / "exported", tokenizer=embedder.tokenizer)
    tiny.assert_close(library.SentenceTransformer(str(tmp_path / "exported")).encode(texts), original.encode(texts))


def test_bart_shifts_its_input_when_the_decoder_has_none(checkpoint):
    original, folder = checkpoint("bart")
    shifted = np.insert(IDS[:, :-1], 0, 2, axis=1)
    expected = tiny.torch_outputs(original, IDS, MASK, decoder_input_ids=shifted)["logits"]
    tiny.assert_close(jf.load(folder)(IDS, MASK).logits[MASK == 1], expected[MASK == 1], 1e-4)


def test_marian_leaves_given_embeddings_unscaled(checkpoint):
    original, folder = checkpoint("marian")
    embeds = tiny.draw("model.shared.weight", (tiny.VOCAB, tiny.WIDTH))[IDS] * tiny.WIDTH**0.5
    out = jf.load(folder)(None, MASK, inputs_embeds=embeds, **TARGETS)
    tiny.assert_close(out.logits[REAL], tiny.torch_outputs(original, IDS, MASK, **TARGETS)["logits"][REAL], 1e-4)


def test_a_program_takes_sources_and_targets_of_any_lengths(checkpoint, tmp_path):
    original, folder = checkpoint("t5")
    model = jf.load(folder)
    jf.export(model, tmp_path / "program", "stablehlo")
    batch = {name: np.int32(ids) for name, ids in ({"input_ids": IDS, "attention_mask": MASK} | TARGETS).items()}
    logits = run_exported(tmp_path / "program", input_names(model), batch)["logits"]
    tiny.assert_close(logits[REAL], tiny.torch_outputs(original, IDS, MASK, **TARGETS)["logits"][REAL], 1e-4)


def test_fewer_decoder_layers_keeps_the_first(checkpoint):
    original, folder = checkpoint("bart")
    model = jf.load(folder, config={"decoder_layers": 1}, key=jax.random.key(0))
    states = tiny.torch_outputs(original, IDS, MASK, **TARGETS, output_hidden_states=True)["decoder_hidden_states"]
    tiny.assert_close(model(IDS, MASK, **TARGETS).last_hidden_state[REAL], states[1][REAL], 1e-4)


def test_mistakes_are_named(checkpoint, tmp_path):
    t5, marian = jf.load(checkpoint("t5").folder), checkpoint("marian").folder
    for call, message in [
        (lambda: t5(IDS), 'needs decoder_input_ids.*start token, 0.*head="encoder"'),
        (lambda: t5(IDS, decoder_input_ids=TARGET_IDS[:1]), "has 1 rows, but the input has 2"),
        (lambda: t5(IDS, decoder_input_ids=[[0], [-100]]), "decoder_input_ids.*-100"),
        (lambda: t5(IDS, decoder_attention_mask=MASK), "needs decoder_input_ids"),
        (lambda: t5.init_cache(1, 8), "takes no cache"),
        (lambda: jf.Generator(t5, dtype="float16"), "overflow float16. Use bfloat16"),
        (lambda: jf.load(checkpoint("bert").folder)(IDS, **TARGETS), "takes no decoder_input_ids"),
        (lambda: jf.load(marian, config={"share_encoder_decoder_embeddings": False}), "share_encoder_decoder"),
        (lambda: jf.export(jf.load(marian, head="encoder"), tmp_path / "out"), "no class for the encoder"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
