"""The model options and the steps around the model that transformers gives each class of tokenizers."""

from typing import Any

from jaxformers.text.backend import COMPILES, Spec, byte_level_spec, components
from jaxformers.text.classes import Stages
from jaxformers.text.ctrl import WORD_END
from jaxformers.text.spoken_languages import language_code

# A special token, the end of an English contraction, letters, one digit, or other visible characters.
_CLIP_WORD = r"<\|startoftext\|>|<\|endoftext\|>|'(?:[stmd]|re|ve|ll)|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"
# A contraction's end; letters, with one mark before them; a digit; marks; line ends; and two kinds of other space.
_QWEN_WORD = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# There, a combining mark counts as a letter.
_QWEN_3_5_WORD = _QWEN_WORD.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")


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

    if kind in ("bert", "mpnet"):
        template = wrap("BertProcessing" if kind == "bert" else "RobertaProcessing", "cls", "sep")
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
            "post_processor": template | {"trim_offsets": kind == "mpnet"},
        }
    if kind in ("xlm-roberta", "camembert"):
        unknown = 3 if kind == "xlm-roberta" else ids["unk"]
        return _unigram_stages(config, spec, unknown, []) | {"post_processor": wrap("RobertaProcessing", "bos", "eos")}
    if kind == "albert":
        template = spec.get("post_processor") or wrap("BertProcessing", "cls", "sep")
        return _unigram_stages(config, spec, 1, _albert_normalizers(config)) | {"post_processor": template}
    if kind in ("t5", "marian"):
        a, b, eos = {"seq": "A"}, {"seq": "B"}, {"ids": [ids["eos"]]}
        pair = [a, eos, b, eos] if kind == "t5" else [a, b, eos]
        stages = _unigram_stages({}, spec, 2, []) if kind == "t5" else {}
        return stages | {"post_processor": {"type": "TemplateProcessing", "single": [a, eos], "pair": pair}}
    if kind == "clip":
        return _clip_stages(model, roles["unk"]["content"]) | {
            "post_processor": wrap("RobertaProcessing", "bos", "eos")
        }
    if kind == "deberta":
        template = wrap("BertProcessing", "cls", "sep")
        return _deberta_stages(config, spec, roles["unk"]["content"]) | {"post_processor": template}
    if kind == "nllb":
        return _nllb_stages(spec, roles["unk"]["content"])
    if kind is None or kind == "m2m":
        return {}
    if kind == "gemma":
        stages = _gemma_stages(model, roles["unk"]["content"])
    else:
        stages = _llama_stages(config, model) if kind == "llama" else _byte_level_stages(kind, config, model)
    if kind == "roberta":
        stages["post_processor"] = wrap("RobertaProcessing", "cls", "sep")
    elif kind == "whisper":
        stages["post_processor"] = _whisper_template(config, spec, ids["eos"])
    elif kind == "gpt-neox" or not spec.get("post_processor"):
        start, end = ([{"ids": [ids[role]]}] if config.get(f"add_{role}_token") else [] for role in ("bos", "eos"))
        first: list[Spec] = [*start, {"seq": "A"}, *end]
        second: list[Spec] = [*start, {"seq": "B"}, *end]
        second = [item | {"type_id": 1} for item in second]
        stages["post_processor"] = {"type": "TemplateProcessing", "single": first, "pair": first + second}
    return stages


def _whisper_template(config: dict[str, Any], spec: Spec, end: int) -> Spec:
    """A text begins with the tokens that say what it is."""
    ids, language = {token["content"]: token["id"] for token in spec["added_tokens"]}, config.get("language")
    names = ["startoftranscript", language and language_code(language), config.get("task")]
    names += [] if config.get("predict_timestamps") else ["notimestamps"]
    first = [*({"ids": [ids[f"<|{name}|>"]]} for name in names if name), {"seq": "A"}]
    pair = [*first, {"seq": "B", "type_id": 1}, {"ids": [end], "type_id": 1}]
    return {"type": "TemplateProcessing", "single": [*first, {"ids": [end]}], "pair": pair}


def _byte_level_stages(kind: Stages, config: dict[str, Any], model: Spec) -> Spec:
    plain = byte_level_spec(model["vocab"], model["merges"])
    splitter = step = plain["decoder"] | {"add_prefix_space": bool(config.get("add_prefix_space"))}
    if kind in ("qwen2", "qwen3.5"):
        pattern = _QWEN_WORD if kind == "qwen2" else _QWEN_3_5_WORD
        words = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        splitter = {"type": "Sequence", "pretokenizers": [words, step | {"use_regex": False}]}
    normalizer = {"type": "NFC"} if kind in ("qwen2", "qwen3.5", "gpt-neox") else None
    return {"model": plain["model"], "normalizer": normalizer, "pre_tokenizer": splitter, "decoder": step}


def _llama_stages(config: dict[str, Any], model: Spec) -> Spec:
    adds_space = config.get("add_prefix_space") is not False
    scheme = "never" if not adds_space else "always" if config.get("legacy") else "first"
    spaces = _replace("String", "\u2581", " ")
    strip = [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * adds_space
    return {
        "model": {"type": "BPE", "vocab": model["vocab"], "merges": model["merges"], "byte_fallback": True},
        "normalizer": None,
        "pre_tokenizer": {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": scheme, "split": False},
        "decoder": {"type": "Sequence", "decoders": [spaces, {"type": "ByteFallback"}, {"type": "Fuse"}, *strip]},
    }


def _gemma_stages(model: Spec, unknown: str) -> Spec:
    spelt = [_replace("String", "\u2581", " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    return {
        "model": _bpe(model, unknown, byte_fallback=True),
        "normalizer": _replace("String", " ", "\u2581"),
        "pre_tokenizer": None,  # transformers splits at spaces, but by then there are none.
        "decoder": {"type": "Sequence", "decoders": spelt},
    }


def _nllb_stages(spec: Spec, unknown: str) -> Spec:
    """Its template follows the language."""
    charsmap, metaspace = _charsmap(spec), _metaspace("always")
    return {
        "model": _bpe(spec["model"], unknown, byte_fallback=False),
        "normalizer": _in_turn([*charsmap, _replace("Regex", " {2,}", " ")]) if charsmap else None,
        "pre_tokenizer": metaspace,
        "decoder": metaspace,
    }


def _deberta_stages(config: dict[str, Any], spec: Spec, unknown: str) -> Spec:
    vocab, strip = spec["model"]["vocab"], {"type": "Strip", "strip_left": False, "strip_right": True}
    unknown_id = next((id for id, (piece, score) in enumerate(vocab) if (piece, score) == (unknown, 0)), None)
    steps: list[Spec] = [{"type": "Lowercase"}] if config.get("do_lower_case") else []
    if charsmap := _charsmap(spec):
        steps += [*charsmap, strip, _replace("Regex", " {2,}", " ")]
    else:
        steps += [_replace("Regex", r"\s{2,}|[\n\r\t]", " "), {"type": "NFC"}, strip]
    metaspace = _metaspace("always" if config.get("add_prefix_space", True) else "first")
    if COMPILES and config.get("split_by_punct"):
        raise ValueError("split_by_punct needs tokenizers 0.x")
    marks = [{"type": "Punctuation", "behavior": "Isolated"}] if config.get("split_by_punct") else []
    return {
        "model": {"type": "Unigram", "vocab": vocab, "byte_fallback": False}
        | {"unk_id": config.get("unk_id", 1) if unknown_id is None else unknown_id},
        "normalizer": _in_turn(steps),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*marks, metaspace]},
        "decoder": metaspace,
    }


def _bpe(model: Spec, unknown: str, byte_fallback: bool) -> Spec:
    options = {"unk_token": unknown, "fuse_unk": True, "byte_fallback": byte_fallback}
    return {"type": "BPE", "vocab": model["vocab"], "merges": model["merges"], **options}


def _replace(kind: str, pattern: str, content: str) -> Spec:
    return {"type": "Replace", "pattern": {kind: pattern}, "content": content}


def _metaspace(scheme: str) -> Spec:
    return {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": scheme, "split": True}


def _charsmap(spec: Spec) -> list[Spec]:
    return [step for step in components(spec.get("normalizer")) if step["type"] == "Precompiled"][:1]


def _unigram_stages(config: dict[str, Any], spec: Spec, unknown: int, normalizers: list[Spec]) -> Spec:
    scheme = "always" if config.get("add_prefix_space", True) else "never"
    metaspace = _metaspace(scheme)
    # transformers never encodes to byte pieces here, but a model such as mT5 may write them.
    has_bytes = any(piece == "<0xC3>" for piece, _ in spec["model"]["vocab"])
    return {
        "model": {"type": "Unigram", "vocab": spec["model"]["vocab"], "unk_id": unknown, "byte_fallback": False},
        "normalizer": _in_turn(normalizers + _charsmap(spec)),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, metaspace]},
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, metaspace]} if has_bytes else metaspace,
    }


def _albert_normalizers(config: dict[str, Any]) -> list[Spec]:
    steps: list[Spec] = [_replace("String", quote, '"') for quote in ("``", "''")]
    if not config.get("keep_accents"):
        steps += [{"type": "NFKD"}, {"type": "StripAccents"}]
    if config.get("do_lower_case", True):
        steps.append({"type": "Lowercase"})
    return steps


def _clip_stages(model: Spec, unknown: str) -> Spec:
    plain = byte_level_spec(model["vocab"], model["merges"])
    one_space = _replace("Regex", r"\s+", " ")
    words = {"type": "Split", "pattern": {"Regex": _CLIP_WORD}, "behavior": "Removed", "invert": True}
    return {
        "model": plain["model"] | {"end_of_word_suffix": WORD_END, "unk_token": unknown, "fuse_unk": False},
        "normalizer": _in_turn([{"type": "NFC"}, one_space, {"type": "Lowercase"}]),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [words, plain["pre_tokenizer"]]},
        "decoder": plain["decoder"],
    }


def _in_turn(normalizers: list[Spec]) -> Spec | None:
    if len(normalizers) > 1:
        return {"type": "Sequence", "normalizers": normalizers}
    return normalizers[0] if normalizers else None


def set_lowercase(spec: Spec, lowercase: bool) -> None:
    steps = [step for step in components(spec.get("normalizer")) if step["type"] != "Lowercase"]
    if lowercase:
        steps.insert(0, {"type": "Lowercase"})
    else:
        steps = [step | {"lowercase": False} if "lowercase" in step else step for step in steps]
    spec["normalizer"] = _in_turn(steps)
