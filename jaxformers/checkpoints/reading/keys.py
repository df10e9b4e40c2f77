"""Every key of sentence-transformers' and PEFT's files and of generation_config.json: followed, harmless or refused.

docs/settings.md gives the reasons, and tests check both against upstream. The tokenizer's keys are in `text.keys`.
"""

from collections.abc import Mapping
from typing import Any

from jaxformers.errors import InputError
from jaxformers.text.keys import Keys


def _keys(followed: str = "", harmless: str = "", refused: str = "") -> Keys:
    return Keys(followed.split(), harmless.split(), refused.split())


_FINDING_FILES = """
    cache_dir force_download local_files_only proxies revision subfolder token trust_remote_code code_revision
"""

KEYS = {
    "modules.json": _keys(followed="type path", harmless="idx name kwargs"),
    "config_sentence_transformers.json": _keys(
        followed="""
            model_type prompts default_prompt_name similarity_fn_name truncate_dim activation_fn
            query_prefix document_prefix query_length document_length query_expansion do_query_expansion
            attend_to_expansion_tokens attend_to_mask_tokens skiplist_words
        """,
        harmless="__version__ requirements keep_in_fp32_modules",
    ),
    "sentence_bert_config.json": _keys(
        followed="""
            max_seq_length do_lower_case transformer_task modality_config module_output_name processing_kwargs
            config_kwargs config_args model_kwargs model_args processor_kwargs tokenizer_args
            query_length document_length query_expansion
        """,
        harmless="unpad_inputs backend cache_dir",
        refused="tokenizer_name_or_path",
    ),
    # Any key of the model's config is followed too.
    "config_kwargs": _keys(followed="model_type", harmless=_FINDING_FILES, refused="gguf_file _configuration_file"),
    "model_kwargs": _keys(
        harmless=f"""
            {_FINDING_FILES} dtype torch_dtype attn_implementation experts_implementation add_pooling_layer
            device_map device_mesh distributed_config tp_plan tp_size max_memory offload_folder offload_buffers
            offload_state_dict low_cpu_mem_usage disable_mmap weights_only use_kernels kernel_config kernels_mode
            allow_all_kernels fusion_config tqdm_class mirror from_tf from_flax adapter_name
        """,
        refused="""
            variant use_safetensors gguf_file state_dict key_mapping ignore_mismatched_sizes quantization_config
            adapter_kwargs config generation_config output_loading_info
        """,
    ),
    "processing_kwargs": _keys(followed="text common chat_template", harmless="audio image video"),
    # And "common", which is laid over it.
    "processing_kwargs.text": _keys(
        followed="max_length",
        harmless="""
            padding pad_to_multiple_of stride return_tensors return_special_tokens_mask return_offsets_mapping
            return_length verbose logits_to_keep
        """,
        refused="""
            truncation add_special_tokens split_special_tokens is_split_into_words padding_side return_token_type_ids
            return_attention_mask return_overflowing_tokens text_pair text_target text_pair_target max_target_length
            tokenizer_kwargs
        """,
    ),
    "Pooling": _keys(
        followed="""
            pooling_mode include_prompt pooling_mode_cls_token pooling_mode_max_tokens pooling_mode_mean_tokens
            pooling_mode_mean_sqrt_len_tokens pooling_mode_weightedmean_tokens pooling_mode_lasttoken
        """,
        harmless="embedding_dimension word_embedding_dimension",
    ),
    "Dense": _keys(
        followed="out_features bias activation_function module_input_name module_output_name",
        harmless="in_features",
        refused="use_residual init_weight init_bias",
    ),
    "LayerNorm": _keys(harmless="dimension"),
    "Normalize": _keys(followed="module_input_name module_output_name"),
    "Dropout": _keys(harmless="dropout"),
    "SpladePooling": _keys(
        followed="pooling_strategy activation_function",
        harmless="embedding_dimension word_embedding_dimension chunk_size",
    ),
    "MultiVectorMask": _keys(followed="skiplist_words skiplist_tasks", refused="keep_only_token_ids"),
    "LogitScore": _keys(followed="true_token_id false_token_id module_input_name"),
    "generation_config.json": _keys(
        followed="""
            bos_token_id eos_token_id max_length max_new_tokens min_length min_new_tokens stop_strings
            num_return_sequences do_sample temperature top_k top_p min_p num_beams length_penalty early_stopping
            repetition_penalty no_repeat_ngram_size bad_words_ids suppress_tokens sequence_bias
            forced_bos_token_id forced_eos_token_id renormalize_logits decoder_start_token_id
            force_bos_token_to_be_generated
        """,
        harmless="""
            pad_token_id transformers_version _from_model_config _commit_hash
            output_attentions output_hidden_states output_scores output_logits return_dict_in_generate
            use_cache cache_implementation cache_config max_cache_len compile_config disable_compile low_memory
            continuous_batching_config prefill_chunk_size use_mtp speculation_type is_assistant num_assistant_tokens
            num_assistant_tokens_schedule assistant_confidence_threshold assistant_early_exit assistant_lookbehind
            assistant_ensemble_weight target_lookbehind prompt_lookup_num_tokens max_matching_ngram_size
        """,
        refused="""
            max_time top_h typical_p epsilon_cutoff eta_cutoff num_beam_groups diversity_penalty
            encoder_repetition_penalty encoder_no_repeat_ngram_size begin_suppress_tokens
            exponential_decay_length_penalty force_words_ids constraints
            remove_invalid_values token_healing guidance_scale watermarking_config penalty_alpha dola_layers
        """,
    ),
    "adapter_config.json": _keys(
        followed="""
            peft_type task_type auto_mapping base_model_name_or_path revision r lora_alpha rank_pattern alpha_pattern
            use_rslora use_dora lora_dropout init_lora_weights target_modules exclude_modules layers_to_transform
            ensure_weight_tying modules_to_save
        """,
        harmless="""
            bias layers_pattern fan_in_fan_out inference_mode peft_version
            runtime_config megatron_core qalora_group_size loftq_config eva_config corda_config astra_config
            lora_ga_config
        """,
        refused="""
            lora_bias use_qalora use_bdlora alora_invocation_tokens arrow_config kasa_config velora_config
            monteclora_config megatron_config layer_replication target_parameters trainable_token_indices
        """,
    ),
}

# In these, upstream fails on a key that it does not know, or hands it on. In the others it ignores such a key.
_NO_OTHER_KEYS = (
    "sentence_bert_config.json",
    "model_kwargs",
    "processing_kwargs.text",
    "Pooling",
    "LayerNorm",
    "Dropout",
    "SpladePooling",
    "MultiVectorMask",
    "LogitScore",
)

UNSET: tuple[Any, ...] = (None, False, "", [], {})
# The values of a refused key that change nothing, where they are not those above.
_USUAL: dict[str, tuple[Any, ...]] = {
    "use_safetensors": (None, True),
    "truncation": (True, "longest_first"),
    "add_special_tokens": (True,),
    "split_special_tokens": (),
    "padding_side": (None, "right"),
    "return_token_type_ids": (None,),
    "return_attention_mask": (None, True),
}


def check_keys(table: str, settings: Mapping[str, Any], where: str) -> None:
    keys = KEYS[table]
    found = []
    for key, value in settings.items():
        if key in keys.refused:
            refused = value not in _USUAL.get(key, UNSET)
        elif table == "adapter_config.json":  # Each new variant of LoRA brings a key, which is unset in the others.
            refused = key not in keys.followed + keys.harmless and value not in UNSET
        else:
            refused = table in _NO_OTHER_KEYS and key not in keys.followed + keys.harmless and value is not None
        if refused:
            found.append(f"{key}={value!r:.60}")
    if found:
        raise InputError(f"{where} sets {' and '.join(found)}, which is not supported.")
