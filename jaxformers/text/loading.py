"""From a checkpoint's files to a tokenizer that gives transformers' ids."""

import json
from typing import Any

import tokenizers

from jaxformers.errors import CheckpointError, InputError
from jaxformers.hub.sources import ModelFiles, Source, open_source
from jaxformers.text.backend import Spec, byte_level_spec, components, new_spec
from jaxformers.text.codec import Codec
from jaxformers.text.ctrl import ctrl_spec, looks_like_ctrl
from jaxformers.text.pipeline import Pipeline, vocabulary
from jaxformers.text.settings import LOWERCASE_KEY, Settings, read_settings
from jaxformers.text.stages import BERTS, family_stages, set_lowercase
from jaxformers.text.template import Conventions, templates
from jaxformers.text.tokenizer import Tokenizer

_VOCABULARY_FILES = (("tokenizer.json",), ("vocab.json", "merges.txt"), ("vocab.txt",))
_SIDE_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_WITHOUT_SEGMENTS = ("gpt2", "ctrl", "roberta", "xlm-roberta", "distilbert")


def load_tokenizer(source: Source, *, lowercase: bool | None = None, revision: str | None = None) -> Tokenizer:
    """Load the tokenizer of a Hugging Face name or a folder. `lowercase` overrides the checkpoint's.

    >>> jf.load_tokenizer("openai-community/gpt2").encode("Hello world")
    [15496, 995]
    """
    return tokenizer_from(open_source(source, revision), lowercase)


def has_tokenizer(files: ModelFiles) -> bool:
    return bool(_vocabulary_files(files))


def tokenizer_from(files: ModelFiles, lowercase: bool | None = None) -> Tokenizer:
    if lowercase is not None and not isinstance(lowercase, bool):
        raise InputError(f"lowercase={lowercase!r} is not supported. Give True, False or None.")
    if not has_tokenizer(files):
        raise CheckpointError(
            f"{files.name} has no tokenizer: it needs tokenizer.json, vocab.txt, or vocab.json with merges.txt."
        )
    try:
        return _build(files, lowercase)
    except (OSError, MemoryError):
        raise
    except Exception as error:  # tokenizers 0.23 raises plain Exception.
        if isinstance(error, CheckpointError) and (files.name in str(error) or str(files.folder) in str(error)):
            raise
        reason = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise CheckpointError(
            f"The tokenizer of {files.name} ({' and '.join(_vocabulary_files(files))}) cannot be used with "
            f"tokenizers {tokenizers.__version__}: {reason}."
        ) from error


def _vocabulary_files(files: ModelFiles) -> tuple[str, ...]:
    return next((group for group in _VOCABULARY_FILES if all(file in files for file in group)), ())


def _build(files: ModelFiles, lowercase: bool | None) -> Tokenizer:
    settings = read_settings(files)
    spec, family = _read_spec(files, settings)
    changes = _config_changes(settings, family, lowercase)
    config = settings.config | changes
    roles = settings.roles(family)
    vocab = vocabulary(spec)
    added = settings.added_tokens(spec.get("added_tokens") or [], vocab, roles)
    vocab = vocab | {token["content"]: token["id"] for token in added}
    role_ids = {role: vocab[token["content"]] for role, token in roles.items()}

    table = None
    if family == "CTRL":
        spec, table = ctrl_spec(vocab, spec["model"]["merges"], added, roles["unk"]["content"])
    else:
        spec["added_tokens"] = added
        if spec.get("version", "1.0") == "1.0":  # What tokenizers 1.x writes has other stages.
            spec |= family_stages(family, config, spec, roles, role_ids)
    if config.get(LOWERCASE_KEY) is not None:
        set_lowercase(spec, config[LOWERCASE_KEY])

    single, pair = templates(spec.get("post_processor"))
    has_segments = any(slot.segment for slot in pair.slots) and family in ("Bert", None)
    asks_to_trim = any(step.get("trim_offsets") for step in components(spec.get("post_processor")))
    conventions = Conventions(
        single=single,
        pair=pair,
        role_ids=role_ids,
        special_ids=frozenset(token["id"] for token in added if token["special"]),
        max_length=settings.max_length,
        cuts_left=config.get("truncation_side") == "left",
        has_segments=has_segments and bool(pair.special_count) and settings.model_type not in _WITHOUT_SEGMENTS,
        trims_offsets=config.get("trim_offsets", True) if family == "Roberta" else asks_to_trim,
    )
    pipeline = Pipeline(spec) if table is None else Pipeline(spec, vocab, table)
    return Tokenizer(Codec(pipeline, conventions, _files_to_save(files, changes)))


def _read_spec(files: ModelFiles, settings: Settings) -> tuple[Spec, str | None]:
    """The stored tokenizer and its family, which the older files imply where nothing names it."""
    family, names = settings.family, _vocabulary_files(files)
    if names == ("tokenizer.json",):
        return files.json("tokenizer.json"), family
    if settings.declared and not family:
        raise ValueError(f"a {settings.declared} tokenizer is only read from tokenizer.json")
    if names == ("vocab.txt",):
        lines = files.text("vocab.txt").removesuffix("\n").split("\n")
        model = {
            "type": "WordPiece",
            "vocab": {token.rstrip(): id for id, token in enumerate(lines)},
            "unk_token": settings.roles("Bert")["unk"]["content"],
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        }
        if model["unk_token"] not in model["vocab"]:
            raise ValueError(f"the vocabulary lacks its unknown token, {model['unk_token']}")
        return new_spec(model), family or "Bert"
    vocab = files.json("vocab.json")
    lines = [line for line in files.text("merges.txt").split("\n") if not line.startswith("#version")]
    # Some of CTRL's merges hold a no-break space, and so can never apply.
    merges = [parts for parts in map(str.split, lines) if len(parts) == 2]
    if family is None and looks_like_ctrl(vocab, merges):
        family = "CTRL"
    elif family is None:
        family = "Roberta" if {"<s>", "</s>", "<mask>"} <= vocab.keys() else "GPT2"
    return byte_level_spec(vocab, merges), family


def _config_changes(settings: Settings, family: str | None, lowercase: bool | None) -> dict[str, Any]:
    """What tokenizer_config.json must gain to describe this tokenizer with no other file's help."""
    changes: dict[str, Any] = {}
    if family and not settings.config.get("tokenizer_class"):
        changes["tokenizer_class"] = f"{family}Tokenizer"
    if settings.recipe.get("max_seq_length"):
        changes["model_max_length"] = settings.max_length
    if lowercase is not None and family in BERTS:
        changes |= {"do_lower_case": lowercase, LOWERCASE_KEY: None}
    elif lowercase is not None:
        changes[LOWERCASE_KEY] = lowercase
    elif settings.recipe.get("do_lower_case") and LOWERCASE_KEY not in settings.config:
        changes[LOWERCASE_KEY] = True
    return changes


def _files_to_save(files: ModelFiles, changes: dict[str, Any]) -> dict[str, bytes]:
    """Held in memory, since the source folder may be gone or replaced by the time of saving."""
    at_hand = [name for group in _VOCABULARY_FILES for name in group if (files.folder / name).is_file()]
    saved = {name: files.path(name).read_bytes() for name in [*at_hand, *_SIDE_FILES] if name in files}
    config = files.json("tokenizer_config.json", optional=True)
    if config | changes != config:
        saved["tokenizer_config.json"] = (json.dumps(config | changes, indent=2) + "\n").encode()
    return saved
