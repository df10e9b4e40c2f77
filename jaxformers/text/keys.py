"""Every key of a tokenizer's files: followed, harmless or refused. docs/settings.md gives the reasons.

transformers stores a key of tokenizer_config.json that it does not know, and never reads it. So a key
that is in no group here is ignored too. A test checks that transformers reads no such key.
"""

from typing import Any, NamedTuple


class Keys(NamedTuple):
    followed: list[str]
    harmless: list[str]
    refused: list[str]  # Unless the value is null, false or empty.


def _keys(followed: str = "", harmless: str = "", refused: str = "") -> Keys:
    return Keys(followed.split(), harmless.split(), refused.split())


KEYS = {
    # special_tokens_map.json and a Transformer stage's tokenizer_args are laid over this file.
    "tokenizer_config.json": _keys(
        followed="""
            tokenizer_class model_max_length max_len truncation_side padding_side model_input_names
            do_lower_case strip_accents keep_accents tokenize_chinese_chars add_prefix_space trim_offsets
            split_by_punct unk_id src_lang tgt_lang legacy_behaviour language task predict_timestamps
            legacy extra_ids jaxformers_lowercase chat_template chat_control_tokens response_template
            *_token add_bos_token add_eos_token extra_special_tokens additional_special_tokens
            model_specific_special_tokens added_tokens_decoder split_special_tokens clean_up_tokenization_spaces
            clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output
        """,
        harmless="""
            sanitize_control_tokens response_schema use_default_system_prompt
            max_length stride truncation_strategy pad_to_multiple_of pad_token_type_id
            do_basic_tokenize never_split errors source_lang target_lang source_spm target_spm target_vocab_file
            normalizer_file language_codes num_madeup_words spm_file special_tokens_pattern
            token_type_ids_pattern token_type_ids_include_special_tokens
            name_or_path is_local local_files_only backend files_loaded verbose processor_class auto_map
            tokenizer slow_tokenizer_class device_map special_tokens_map_file vocab_file merges_file tokenizer_file
        """,
        refused="""
            fast_tokenizer_files gguf_file init_inputs vocab merges tokenizer_object post_processor
            tokenizer_truncation tokenizer_padding fix_mistral_regex separate_vocabs sp_model_kwargs
        """,
    ),
    # What differs when a key is an argument, and not in the file.
    "tokenizer_args": _keys(
        harmless="use_fast trust_remote_code code_revision revision subfolder token cache_dir",
        refused="tokenizer_class tokenizer_type mistral_format config vocab_file merges_file tokenizer_file",
    ),
    "tokenizer.json": _keys(
        followed="""
            version added_tokens normalizer pre_tokenizer model post_processor decoder
            truncation.direction padding.direction padding.pad_token
        """,
        harmless="""
            truncation.max_length truncation.strategy truncation.stride
            padding.strategy padding.pad_to_multiple_of padding.pad_id padding.pad_type_id
        """,
        refused="model.dropout",
    ),
}


def is_followed(key: str) -> bool:
    return key in KEYS["tokenizer_config.json"].followed or key.endswith("_token")


def refuse_keys(where: str, settings: dict[str, Any], refused: list[str]) -> None:
    found = [key for key in refused if settings.get(key)]
    if found:
        raise ValueError(f"{where} sets {' and '.join(found)}, which would change the ids and is not supported")
