"""Models whose weights are too large or gated: their published settings, width and heads, with random weights."""

import json
from pathlib import Path

import numpy as np
import pytest

import jaxformers as jf
from jaxformers.hub.sources import open_source
from tests import tiny
from tests.resources import needs_pytorch, on_hub, reference

pytestmark = [pytest.mark.slow, pytest.mark.sweep, needs_pytorch]
PUBLISHED = json.loads((Path(__file__).parents[1] / "fixtures/published-configs.json").read_text())
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"


def smaller(config):
    """With enough layers for one of each kind."""
    count = {"gemma3_text": 6, "qwen3_5_text": 4, "smollm3": 4}.get(config["model_type"], 1)
    cut = {key: count for key in config if key in ("num_hidden_layers", "encoder_layers", "decoder_layers")}
    cut |= {key: config[key][:count] for key in ("layer_types", "no_rope_layers") if key in config}
    cut |= {key: 1 for key, id in config.items() if key.endswith("token_id") and np.max(id or 0) >= tiny.VOCAB}
    cut |= {key: 16 for key in config if key.endswith("intermediate_size")}
    return {"num_hidden_layers": count} | config | cut | {"vocab_size": tiny.VOCAB}


@pytest.mark.parametrize("name", [*PUBLISHED, pytest.param(SMOLLM3, marks=pytest.mark.hub)])
def test_a_published_config(name, tmp_path):
    torch, transformers = reference("torch"), reference("transformers")
    config = smaller(PUBLISHED.get(name) or open_source(on_hub(name)).json("config.json"))
    (tmp_path / "config.json").write_text(json.dumps(config))
    head = None if config.get("use_bidirectional_attention") else tiny.main_head(config["model_type"])
    auto_class = getattr(transformers, tiny.settings(config["model_type"], head)[0])
    original = auto_class.from_config(transformers.AutoConfig.from_pretrained(tmp_path), dtype="float32").eval()
    with torch.no_grad():
        for key, weight in original.named_parameters():
            is_stored_less_one = key.endswith("norm.weight") and not weight.any()
            weight.copy_(torch.from_numpy(tiny.draw(key, tuple(weight.shape)) - is_stored_less_one))
    original.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(config))

    ids, model = (
        np.array(tiny.random_rows([min(600, config.get("max_position_embeddings", 600))])),
        jf.load(tmp_path, head=head),
    )
    output = tiny.output_of(head or "encoder")
    tiny.assert_close(getattr(model(**tiny.inputs(model, ids)), output), tiny.torch_outputs(original, ids)[output])
