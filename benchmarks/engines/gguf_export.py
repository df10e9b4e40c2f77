"""BERT, GPT-2 and Llama checkpoints as float32 GGUF files with no vocabulary, since the benchmark passes ids."""

from pathlib import Path

import gguf
import numpy as np
from safetensors.torch import load_file
from transformers import AutoConfig

ARCHITECTURES = {"bert": gguf.MODEL_ARCH.BERT, "gpt2": gguf.MODEL_ARCH.GPT2, "llama": gguf.MODEL_ARCH.LLAMA}
UNUSED = ("cls.", "pooler.", "embeddings.position_ids")


def export(folder: Path, path: Path) -> None:
    config = AutoConfig.from_pretrained(folder)
    kind, depth = config.model_type, config.hidden_size // config.num_attention_heads

    writer = gguf.GGUFWriter(path, kind)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(getattr(config, "intermediate_size", 4 * config.hidden_size))
    writer.add_head_count(config.num_attention_heads)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    if kind == "bert":
        writer.add_layer_norm_eps(config.layer_norm_eps)
        writer.add_causal_attention(False)
        writer.add_token_type_count(config.type_vocab_size)
    elif kind == "gpt2":
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
    else:
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_rope_dimension_count(depth)
        writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

    names = gguf.get_tensor_name_map(ARCHITECTURES[kind], config.num_hidden_layers)
    for key, tensor in load_file(folder / "model.safetensors").items():
        key = key.removeprefix("bert.").replace(".gamma", ".weight").replace(".beta", ".bias")
        if key.startswith(UNUSED) or key.endswith((".attn.bias", ".attn.masked_bias")):
            continue
        weight = tensor.float().numpy()
        if key.startswith("h."):  # GPT-2 stores its products' weights as [inputs, outputs].
            weight = weight.T
        if key.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp turns neighbouring channels together.
            weight = weight.reshape(-1, 2, depth // 2, config.hidden_size).swapaxes(1, 2).reshape(weight.shape)
        name = names.get_name(key, (".weight", ".bias")) or names.get_name(f"transformer.{key}", (".weight", ".bias"))
        if name is None:
            raise ValueError(f"GGUF has no name for {key}")
        writer.add_tensor(name, np.ascontiguousarray(weight, np.float32))

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
