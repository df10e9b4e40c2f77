"""The model options and the steps around the model that transformers gives each class of tokenizers."""

from typing import Any

from jaxformers.text.backend import Spec, byte_level_spec, components
from jaxformers.text.classes import Stages


def wordpiece_model(vocab: dict[str, int], unknown: str) -> Spec:
    options = {"unk_token": unknown, "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    return {"type": "WordPiece", "vocab": vocab, **options}


def class_stages(
    kind: Stages | None, config: dict[str, Any], spec: Spec, roles: dict[str, Spec], ids: dict[str, int]
) -> Spec:
    """The stages that transformers builds from tokenizer_config.json, whatever tokenizer.json says."""

    model = spec["model"]

    def wrap(processor: str, start: str, end: str) -> Spec:
        tokens = {"cls": [roles[start]["content"], ids[start]], "sep": [roles[end]["content"], ids[end]]}
        return {"type": processor, **tokens}

    if kind == "bert":
        return {
            "model": wordpiece_model(model["vocab"], roles["unk"]["content"]),
            "normalizer": {
                "type": "BertNormalizer",
                "clean_text": True,
                "handle_chinese_chars": config.get("tokenize_chinese_chars", True),
                "strip_accents": config.get("strip_accents"),
                "lowercase": config.get("do_lower_case", True),
            },
            "pre_tokenizer": {"type": "BertPreTokenizer"},
            "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
            "post_processor": wrap("BertProcessing", "cls", "sep"),
        }
    if kind == "xlm-roberta":
        scheme = "always" if config.get("add_prefix_space", True) else "never"
        metaspace = {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": scheme, "split": True}
        charsmaps = [step for step in components(spec.get("normalizer")) if step["type"] == "Precompiled"]
        return {
            "model": {"type": "Unigram", "vocab": model["vocab"], "unk_id": 3, "byte_fallback": False},
            "normalizer": charsmaps[0] if charsmaps else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, metaspace]},
            "decoder": metaspace,
            "post_processor": wrap("RobertaProcessing", "bos", "eos"),
        }
    if kind not in ("gpt2", "roberta"):
        return {}
    plain = byte_level_spec(model["vocab"], model["merges"])
    step = plain["decoder"] | {"add_prefix_space": bool(config.get("add_prefix_space"))}
    stages: Spec = {"model": plain["model"], "normalizer": None, "pre_tokenizer": step, "decoder": step}
    if kind == "roberta":
        stages["post_processor"] = wrap("RobertaProcessing", "cls", "sep")
    elif not spec.get("post_processor"):
        start, end = ([{"ids": [ids[role]]}] if config.get(f"add_{role}_token") else [] for role in ("bos", "eos"))
        first: list[Spec] = [*start, {"seq": "A"}, *end]
        second: list[Spec] = [*start, {"seq": "B"}, *end]
        second = [item | {"type_id": 1} for item in second]
        stages["post_processor"] = {"type": "TemplateProcessing", "single": first, "pair": first + second}
    return stages


def set_lowercase(spec: Spec, lowercase: bool) -> None:
    steps = [step for step in components(spec.get("normalizer")) if step["type"] != "Lowercase"]
    if lowercase:
        steps.insert(0, {"type": "Lowercase"})
    else:
        steps = [step | {"lowercase": False} if "lowercase" in step else step for step in steps]
    spec["normalizer"] = {"type": "Sequence", "normalizers": steps} if steps else None
