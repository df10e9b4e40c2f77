"""BERT and GPT-2 checkpoints as float32 GGUF files with no vocabulary, since the benchmark passes ids."""

import json
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import load_file

ARCHITECTURES = {"bert": gguf.MODEL_ARCH.BERT, "gpt2": gguf.MODEL_ARCH.GPT2}
UNUSED = ("cls.", "pooler.", "embeddings.position_ids")


def export(folder: Path, path: Path) -> None:
    config = json.loads((folder / "config.json").read_text())
    kind = config["model_type"]
    if kind == "bert":
        keys = "num_hidden_layers", "hidden_size", "num_attention_heads", "max_position_embeddings", "layer_norm_eps"
    else:
        keys = "n_layer", "n_embd", "n_head", "n_positions", "layer_norm_epsilon"
    layers, width, heads, positions, epsilon = (config[key] for key in keys)

    writer = gguf.GGUFWriter(path, kind)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_block_count(layers)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(config.get("intermediate_size", 4 * width))
    writer.add_head_count(heads)
    writer.add_context_length(positions)
    writer.add_layer_norm_eps(epsilon)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    if kind == "bert":
        writer.add_causal_attention(False)
        writer.add_token_type_count(config["type_vocab_size"])

    names = gguf.get_tensor_name_map(ARCHITECTURES[kind], layers)
    for key, weight in load_file(folder / "model.safetensors").items():
        key = key.removeprefix("bert.").replace(".gamma", ".weight").replace(".beta", ".bias")
        if key.startswith(UNUSED) or key.endswith((".attn.bias", ".attn.masked_bias")):
            continue
        if key.startswith("h."):  # GPT-2 stores its products' weights as [inputs, outputs].
            weight = weight.T
        name = names.get_name(key, (".weight", ".bias")) or names.get_name(f"transformer.{key}", (".weight", ".bias"))
        if name is None:
            raise ValueError(f"GGUF has no name for {key}")
        writer.add_tensor(name, np.ascontiguousarray(weight, np.float32))

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
