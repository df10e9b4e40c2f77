"""From a checkpoint's files to a tokenizer that gives transformers' ids."""

import contextlib
import gc
import json
from collections.abc import Iterator
from typing import Any

import tokenizers

from jaxformers.errors import CheckpointError, InputError
from jaxformers.hub.adapters import named_base
from jaxformers.hub.sources import ModelFiles, Source, open_source
from jaxformers.text import marian, sentencepiece_files
from jaxformers.text.backend import Spec, byte_level_spec, components, new_spec
from jaxformers.text.chat import ChatTemplate
from jaxformers.text.classes import BY_NAME, TokenizerClass
from jaxformers.text.codec import Codec
from jaxformers.text.ctrl import WORD_END, ctrl_spec, looks_like_ctrl
from jaxformers.text.keys import refuse_keys
from jaxformers.text.languages import Languages
from jaxformers.text.pipeline import Pipeline, kind_of, vocabulary
from jaxformers.text.settings import LOWERCASE_KEY, Settings, read_settings
from jaxformers.text.stages import class_stages, set_lowercase, wordpiece_model
from jaxformers.text.template import Conventions, templates
from jaxformers.text.tokenizer import Tokenizer, with_languages
from jaxformers.text.transformer_stage import TransformerStage, transformer_stage

_VOCABULARY_FILES = (
    ("tokenizer.json",),
    ("vocab.json", "merges.txt"),
    ("vocab.txt",),
    marian.FILES,
    marian.M2M_FILES,
    *((name,) for name in sentencepiece_files.FILES),
)
_SIDE_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja")
_MORE_TEMPLATES = "additional_chat_templates"
_USUAL_TEMPLATES = ("tool_use.jinja", "rag.jinja")


def load_tokenizer(
    source: Source,
    *,
    subfolder: str | None = None,
    lowercase: bool | None = None,
    revision: str | None = None,
    src_lang: str | None = None,
    tgt_lang: str | None = None,
) -> Tokenizer:
    """Load the tokenizer of a Hugging Face name or a folder. `lowercase` overrides the checkpoint's.

    `subfolder` is where the tokenizer is, or else the model that it belongs to. `src_lang` and `tgt_lang` are for NLLB
    and M2M-100.

    >>> jf.load_tokenizer("openai-community/gpt2").encode("Hello world")
    [15496, 995]
    """
    tokenizer = tokenizer_from(tokenizer_files(source, revision, subfolder), lowercase)
    return tokenizer if src_lang is None and tgt_lang is None else with_languages(tokenizer, src_lang, tgt_lang)


def tokenizer_files(source: Source, revision: str | None = None, subfolder: str | None = None) -> ModelFiles:
    """Where a model's tokenizer is: in its subfolder, beside it as in a diffusion pipeline, or in the root.

    An adapter without one has its base's. If there is none, `has_tokenizer` is false of the result.
    """
    files = open_source(source, revision, subfolder)
    places, inner = [files], files.subfolder
    if inner.parts:
        places += [files.at(inner.with_name(inner.name.replace("text_encoder", "tokenizer"))), files.at()]
    return next(filter(has_tokenizer, places), None) or named_base(files, transformer_stage(files).prefix) or files


def has_tokenizer(files: ModelFiles) -> bool:
    return bool(_vocabulary_files(files, transformer_stage(files).prefix))


def tokenizer_from(files: ModelFiles, lowercase: bool | None = None) -> Tokenizer:
    if lowercase is not None and not isinstance(lowercase, bool):
        raise InputError(f"lowercase={lowercase!r} is not supported. Give True, False or None.")
    stage = transformer_stage(files)
    names = _vocabulary_files(files, stage.prefix)
    if not names and "model_index.json" in files:
        raise CheckpointError(f"{files.name} is a pipeline. Name its tokenizer, as in subfolder='tokenizer'.")
    if not names:
        raise CheckpointError(
            f"{files.name} has no tokenizer: it needs tokenizer.json, vocab.txt, vocab.json with merges.txt, "
            "or a SentencePiece model."
        )
    try:
        with _without_collections():
            return _build(files, stage, names, lowercase)
    except (OSError, MemoryError, CheckpointError):  # A CheckpointError names its file already.
        raise
    except Exception as error:  # Our own steps raise a ValueError with a reason, and tokenizers 0.x a plain Exception.
        reason = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise CheckpointError(
            f"The tokenizer of {files.name} ({' and '.join(names)}) cannot be used with "
            f"tokenizers {tokenizers.__version__}: {reason}."
        ) from error


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Parsing makes a list for each merge. Those would set off a full collection, which is slow beside JAX."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _vocabulary_files(files: ModelFiles, prefix: str) -> tuple[str, ...]:
    return next((group for group in _VOCABULARY_FILES if all(prefix + file in files for file in group)), ())


def _build(files: ModelFiles, stage: TransformerStage, names: tuple[str, ...], lowercase: bool | None) -> Tokenizer:
    settings = read_settings(files, stage)
    spec, known = _read_spec(files, stage.prefix, names, settings)
    kind = known.stages if known else None
    if names == ("tokenizer.json",) and kind in ("gpt2", "llama", "qwen2", "qwen3.5", "gemma", "gpt-neox", None):
        # As arguments, these replace the file's template, which a saved copy could not record.
        refuse_keys(f"{stage.file}", settings.arguments, ["add_bos_token", "add_eos_token"])
    changes = _config_changes(settings, stage, known, lowercase)
    is_bare = names == ("vocab.txt",) and stage.prefix + "tokenizer_config.json" not in files
    if is_bare and "do_lower_case" not in changes and not stage.settings.get("do_lower_case") and _is_cased(spec):
        changes["do_lower_case"] = False
    config = settings.config | changes
    defaults = known.tokens if known and kind else {"pad": (spec.get("padding") or {}).get("pad_token", "")}
    roles = settings.roles(defaults)
    vocab = vocabulary(spec)
    added = settings.added_tokens(spec.get("added_tokens") or [], vocab, roles)
    vocab = vocab | {token["content"]: token["id"] for token in added}
    role_ids = {role: vocab[token["content"]] for role, token in roles.items()}
    splits_special = bool(config.get("split_special_tokens"))

    table = None
    if kind == "ctrl":
        # CTRL's reference splits every added token, special or not.
        whole = [token | {"special": True} for token in added] if splits_special else added
        spec, table = ctrl_spec(vocab, spec["model"]["merges"], whole, roles["unk"]["content"])
    else:
        spec["added_tokens"] = added
        if spec.get("version", "1.0") == "1.0":  # What tokenizers 1.x writes has other stages.
            spec |= class_stages(kind, config, spec, roles, role_ids)
    refuse_keys("the model in tokenizer.json", spec["model"], ["dropout"])
    if config.get(LOWERCASE_KEY) is not None:
        set_lowercase(spec, config[LOWERCASE_KEY])

    single, pair = templates(spec.get("post_processor"))
    marks_segments = any(slot.segment for slot in pair.slots) and bool(pair.special_count)
    asks_to_trim = any(step.get("trim_offsets") for step in components(spec.get("post_processor")))
    conventions = Conventions(
        single=single,
        pair=pair,
        role_ids=role_ids,
        special_ids=frozenset(token["id"] for token in added if token["special"]),
        max_length=settings.max_length,
        cuts_left=settings.on_left("truncation", spec),
        pads_left=settings.on_left("padding", spec, usually=bool(known and known.pads_left)),
        has_segments=settings.gives_segments(known.segments if known else marks_segments),
        trims_offsets=config.get("trim_offsets", True) if kind == "roberta" else asks_to_trim,
        cleans_spaces=_cleans_spaces(config, is_bpe="merges" in spec["model"] and kind != "ctrl"),
        lowercases=bool(config.get(LOWERCASE_KEY)),
    )
    saved, targets = _files_to_save(files, stage.prefix, names, changes), None
    if kind in ("marian", "m2m"):
        refuse_keys("this kind of tokenizer", config, [LOWERCASE_KEY])
        backends = marian.backends([saved[name] for name in names[:-1]], spec, role_ids["unk"], splits_special)
        pipeline, targets = (Pipeline(spec, backend=backend) for backend in backends)
    else:
        pipeline = Pipeline(spec, None if table is None else vocab, table, splits_special=splits_special)
    codec = Codec(pipeline, conventions, _chat_template(settings, roles, saved), saved, targets)
    return Tokenizer(
        codec.in_languages(Languages.of(kind, config, added, role_ids)) if kind in ("nllb", "m2m") else codec
    )


def _is_cased(spec: Spec) -> bool:
    """Whether a vocabulary was made from text with capitals. An uncased one may have gained a few words by hand."""
    words = [word for token in vocabulary(spec) if (word := token.removeprefix("##")).isalpha()]
    capitalized = [word for word in words if word != word.lower()]
    return any(len(word) == 1 for word in capitalized) or len(capitalized) > len(words) / 100


def _chat_template(settings: Settings, roles: dict[str, Spec], saved: dict[str, bytes]) -> ChatTemplate:
    named = {f"{role}_token": token for role, token in roles.items()} | settings.named_specials()
    tokens = {name: token if isinstance(token, str) else token["content"] for name, token in named.items()}
    source: Any = saved.get("chat_template.jinja")
    if source and (for_tools := saved.get(f"{_MORE_TEMPLATES}/tool_use.jinja")):
        source = {"default": source, "tool_use": for_tools}
    controls = settings.config.get("chat_control_tokens") or []
    if not isinstance(controls, list):
        raise ValueError(f"chat_control_tokens is {controls!r:.60}, but should be a list")
    source = settings.arguments.get("chat_template") or source or settings.config.get("chat_template")
    return ChatTemplate(source, tokens, controls, settings.config.get("response_template"))


def _cleans_spaces(config: dict[str, Any], is_bpe: bool) -> bool:
    if is_bpe and not config.get("clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"):
        return False
    return bool(config.get("clean_up_tokenization_spaces"))


def _read_spec(
    files: ModelFiles, prefix: str, names: tuple[str, ...], settings: Settings
) -> tuple[Spec, TokenizerClass | None]:
    """The stored tokenizer and its class, which the older files imply where nothing names it."""
    known = settings.tokenizer_class
    for name, group in (("Marian", marian.FILES), ("M2M100", marian.M2M_FILES)):
        if names == group:
            return marian.marian_spec(files.json(prefix + "vocab.json")), BY_NAME[f"{name}Tokenizer"]
        if known is BY_NAME[f"{name}Tokenizer"]:
            raise ValueError(f"a {name} tokenizer is only read from {', '.join(group)}")
    if names[0] in sentencepiece_files.FILES:
        if settings.config.get("tokenizer_class", "") in ("LlamaTokenizer", "LlamaTokenizerFast"):
            known = BY_NAME["LlamaTokenizer"]  # Also for Mistral, whose generic class needs tokenizer.json.
        content = files.path(prefix + names[0]).read_bytes()
        spec = sentencepiece_files.sentencepiece_spec(content, known and known.stages, settings.sentinels)
        # The file's own take the place of the class's.
        controls = [token["content"] for token in spec["added_tokens"] if token["special"]]
        settings.config.setdefault("additional_special_tokens", controls)
        return spec, known
    if names == ("tokenizer.json",):
        spec = files.json(prefix + "tokenizer.json")
        if known and known.stages == "llama" and kind_of(spec) == "byte-level":
            known = BY_NAME["TokenizersBackend"]  # Many a checkpoint names Llama's class for another kind.
        return spec, known
    if settings.declared and not (known and known.stages):
        raise ValueError(f"a {settings.declared} tokenizer is only read from tokenizer.json")
    if names == ("vocab.txt",):
        known = known or BY_NAME["BertTokenizer"]
        lines = files.text(prefix + "vocab.txt").removesuffix("\n").split("\n")
        vocab = {token.rstrip(): id for id, token in enumerate(lines)}
        unknown = settings.roles(known.tokens)["unk"]["content"]
        if unknown not in vocab:
            raise ValueError(f"the vocabulary lacks its unknown token, {unknown}")
        return new_spec(wordpiece_model(vocab, unknown)), known
    vocab = files.json(prefix + "vocab.json")
    lines = [line for line in files.text(prefix + "merges.txt").split("\n") if not line.startswith("#version")]
    # Some of CTRL's merges hold a no-break space, and so can never apply.
    merges = [parts for parts in map(str.split, lines) if len(parts) == 2]
    if known is None and {"<|startoftext|>", "a" + WORD_END} <= vocab.keys():
        known = BY_NAME["CLIPTokenizer"]
    elif known is None and looks_like_ctrl(vocab, merges):
        known = BY_NAME["CTRLTokenizer"]
    elif known is None:
        known = BY_NAME["RobertaTokenizer" if {"<s>", "</s>", "<mask>"} <= vocab.keys() else "GPT2Tokenizer"]
    return byte_level_spec(vocab, merges), known


def _config_changes(
    settings: Settings, stage: TransformerStage, known: TokenizerClass | None, lowercase: bool | None
) -> dict[str, Any]:
    """What tokenizer_config.json must gain to describe this tokenizer with no other file's help."""
    config, changes = settings.config, dict(settings.arguments)
    if known and (config.get("tokenizer_class") or "").removesuffix("Fast") not in known.names:
        changes["tokenizer_class"] = known.names[0]
    has_case_setting = known is not None and known.has_case_setting
    if lowercase is not None and has_case_setting:
        changes |= {"do_lower_case": lowercase, LOWERCASE_KEY: None}
    elif lowercase is not None:
        changes[LOWERCASE_KEY] = lowercase
    elif stage.settings.get("do_lower_case") and config.get(LOWERCASE_KEY) is None:
        if not has_case_setting:
            changes[LOWERCASE_KEY] = True
        elif not config.get("do_lower_case", True):
            # The stage only lowercases, while this setting would also strip accents by default.
            changes |= {"do_lower_case": True, "strip_accents": bool(config.get("strip_accents"))}
    return changes


def _more_templates(files: ModelFiles, prefix: str) -> list[str]:
    chats = prefix + "chat_template.jinja" in files
    names = [name for name in files.names(prefix + _MORE_TEMPLATES, ask=chats) if name.endswith(".jinja")]
    if chats:  # A mirror of the Hub may give no listing.
        names += _USUAL_TEMPLATES
    return [f"{_MORE_TEMPLATES}/{name}" for name in names]


def _files_to_save(files: ModelFiles, prefix: str, used: tuple[str, ...], changes: dict[str, Any]) -> dict[str, bytes]:
    """Held in memory, since the source folder may be gone or replaced by the time of saving."""
    folder = files.folder / prefix
    at_hand = [name for group in _VOCABULARY_FILES for name in group if (folder / name).is_file()]
    names = dict.fromkeys([*used, *at_hand, *_SIDE_FILES, *_more_templates(files, prefix)])
    # Whatever bears on the ids has been asked for by now.
    present = [name for name in names if name in used or files.can_get(prefix + name)]
    saved = {name: files.path(prefix + name).read_bytes() for name in present}

    def update(name: str, values: dict[str, Any]) -> None:
        content = files.json(prefix + name, optional=True)
        if content | values != content:
            saved[name] = (json.dumps(content | values, indent=2) + "\n").encode()

    update("tokenizer_config.json", changes)
    if changes and "special_tokens_map.json" in saved:  # An old value left in this file would win over the new one.
        tokens = files.json(prefix + "special_tokens_map.json")
        update("special_tokens_map.json", {key: changes[key] for key in tokens if key in changes})
    return saved
