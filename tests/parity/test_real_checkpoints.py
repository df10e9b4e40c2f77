"""Real checkpoints against PyTorch and published figures."""

import csv
import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.stats

import jaxformers as jf
from tests import published, tiny
from tests.decoding.expected import assert_same_generations, torch_scores, transformers_generate
from tests.resources import BERT, GPT2, MINILM, data_path, on_hub, reference
from tests.tiny import assert_close, cosines, pad, random_rows, torch_outputs

pytestmark = [pytest.mark.hub, pytest.mark.filterwarnings("ignore:.*cut to the model's limit")]

TEXTS = [
    "The meaning of life is",
    "In a shocking finding, scientists discovered a herd of goats living in a remote valley. They",
    "Hi",
]


@functools.lru_cache(1)
def both(name, torch_class):
    return getattr(reference("transformers"), torch_class).from_pretrained(on_hub(name)), jf.load(name)


@pytest.mark.sweep(but="uncased")
@pytest.mark.parametrize("name", published.POOLED_CASES)
def test_published_pooled_values_from_ten_threads(name):
    encoder = jf.Encoder(jf.load(on_hub(name), config={"hidden_act": "gelu_new"}))

    def check(case):
        with_ids, use_pooler, expected = case
        inputs = published.POOLED_INPUTS if with_ids else {"rows": published.POOLED_INPUTS["rows"]}
        assert_close(encoder.encode(**inputs, use_pooler=use_pooler)[:, :2], expected)

    with ThreadPoolExecutor(10) as pool:
        list(pool.map(check, published.POOLED_CASES[name] * 10))


def test_bert_on_a_ragged_batch_with_positions_and_segments():
    torch_model, model = both(BERT, "BertModel")
    rows, rng = random_rows([130, 1, 17, 60], vocab=30522), np.random.default_rng(0)
    types, positions = ([rng.integers(0, limit, len(row)).tolist() for row in rows] for limit in (2, 512))
    ids, mask = pad(rows)
    given = {"token_type_ids": pad(types)[0], "position_ids": pad(positions)[0]}
    expected, out = torch_outputs(torch_model, ids, mask, **given), model(ids, mask, **given)
    hidden = expected["last_hidden_state"][mask == 1]
    assert_close(out.last_hidden_state[mask == 1], hidden)
    assert_close(out.pooler_output, expected["pooler_output"])
    assert_close(np.concatenate(jf.Encoder(model).encode(rows, types, positions, pooling=None)), hidden)


@pytest.mark.sweep(but="MiniLM")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", [BERT, GPT2, MINILM])
def test_16_bit_types_keep_the_hidden_states(name, dtype):
    batch = jf.load_tokenizer(on_hub(name))(TEXTS)
    ids, mask = batch["input_ids"], batch["attention_mask"]
    expected = torch_outputs(reference("transformers").AutoModel.from_pretrained(name), ids, mask)["last_hidden_state"]
    mean = cosines(jf.load(name, dtype=dtype)(ids, mask).last_hidden_state[mask == 1], expected[mask == 1]).mean()
    assert mean >= 0.99


def test_gpt2_logits_cached_and_uncached():
    torch_model, model = both(GPT2, "GPT2LMHeadModel")
    ids = np.array([jf.load_tokenizer(GPT2).encode(TEXTS[1])])
    expected = torch_outputs(torch_model, ids)["logits"]
    assert_close(model(ids).logits, expected)
    start = model(ids[:, :-1], cache=model.init_cache(1, 32))
    assert_close(np.concatenate([start.logits, model(ids[:, -1:], cache=start.cache).logits], 1), expected)
    assert_close(jf.Generator(model).score(ids[0]), torch_scores(torch_model, ids[0].tolist()))


@pytest.mark.sweep(but="^{}$")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"repetition_penalty": 1.2},
        {"no_repeat_ngram_size": 2},
        {"suppress_tokens": [262, 13], "bad_words_ids": [[407, 257], [11]]},
        {"eos_token_id": 13, "min_new_tokens": 10},
        *(
            {"num_beams": 3, "num_return_sequences": 2, "eos_token_id": 13, "length_penalty": p}
            for p in (0.0, 1.0, 3.0)
        ),
    ],
    ids=str,
)
def test_gpt2_writes_what_transformers_writes(options):
    torch_model, model = both(GPT2, "GPT2LMHeadModel")
    generator, options = jf.Generator(model, tokenizer=GPT2), options | {"max_new_tokens": 14}
    expected = [transformers_generate(torch_model, generator.tokenizer.encode(text), **options) for text in TEXTS[:2]]
    for ours, theirs in zip(generator.generate(TEXTS[:2], **options), expected, strict=True):
        assert_same_generations(ours, theirs)
    alone = generator.generate(TEXTS[0], **options)
    assert_same_generations(alone, expected[0])
    if "eos_token_id" not in options:
        assert alone.text == reference("transformers").AutoTokenizer.from_pretrained(GPT2).decode(expected[0][0][0])


@pytest.mark.sweep
def test_ctrl_at_its_real_width(tmp_path):
    sizes = {"vocab_size": 246534, "n_embd": 1280, "n_head": 16, "dff": 8192, "n_positions": 256}
    torch_model = tiny.build("ctrl", **sizes)
    torch_model.save_pretrained(tmp_path)
    ids, positions = np.array(random_rows([12], vocab=246534)), np.arange(244, 256)[None]
    logits = jf.load(tmp_path)(ids, position_ids=positions).logits
    (tmp_path / "model.safetensors").unlink()
    expected = torch_outputs(torch_model, ids, position_ids=positions)["logits"]
    assert_close(logits, expected)


def test_ctrls_published_continuation():
    generator = jf.Generator(jf.load(on_hub("Salesforce/ctrl")))
    assert generator.generate(published.CTRL_PROMPT, max_new_tokens=16).token_ids == published.CTRL_CONTINUATION


@pytest.mark.sweep
def test_minilm_matches_sentence_transformers_in_18_languages():
    texts = [*data_path("udhr-18-languages.txt").read_text("utf-8").splitlines(), "", " ", "long " * 1000]
    expected = reference("sentence_transformers").SentenceTransformer(on_hub(MINILM)).encode(texts)
    vectors = jf.Embedder(MINILM).embed(texts)
    assert_close(vectors, expected)


@pytest.mark.sweep(but="int8")
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 0.0002), ("int8", 0.002)])
def test_minilms_spearman_on_sts(dtype, tolerance):
    with data_path("stsb-dev.csv").open(encoding="utf-8", newline="") as stream:
        first, second, human = zip(*csv.reader(stream), strict=True)
    similarity = cosines(*np.split(jf.Embedder(on_hub(MINILM), dtype=dtype).embed(first + second), 2))
    spearman = scipy.stats.spearmanr(similarity, np.array(human, float)).statistic
    assert spearman == pytest.approx(0.8672, abs=tolerance)
