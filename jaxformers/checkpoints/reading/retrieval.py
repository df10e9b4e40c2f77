"""What the files of SPLADE, of ColBERT and of a language model that reranks say beyond any other recipe's."""

import json
import string
from collections.abc import Mapping
from typing import Any

from jaxformers.errors import InputError, check_choice, check_integer
from jaxformers.models.embedding import Colbert, LogitScore, Splade

STANFORD_CLASS, STANFORD_FILE, STANFORD_WEIGHT = "HF_ColBERT", "artifact.metadata", "linear.weight"
_LENGTHS = ("query_length", "document_length", "query_expansion")
_NOT_FOR_A_TEMPLATE = (
    "padding",
    "truncation",
    "max_length",
    "return_tensors",
    "continue_final_message",
    "chat_template",
)


def read_splade(settings: Mapping[str, Any]) -> Splade:
    pooling, activation = settings.get("pooling_strategy", "max"), settings.get("activation_function", "relu")
    check_choice("pooling_strategy", pooling, ("max", "sum"))
    check_choice("activation_function", activation, ("relu", "log1p_relu"))
    return Splade(pooling, activation == "log1p_relu")


def read_logit_score(settings: Mapping[str, Any], stage: Mapping[str, Any], vocab_size: int) -> LogitScore:
    """`stage` is what the Transformer before it sets."""
    check_choice("module_input_name", settings.get("module_input_name"), (None, "causal_logits"))
    true = check_integer("true_token_id", settings.get("true_token_id"), 0, vocab_size - 1)
    if (false := settings.get("false_token_id")) is not None:
        false = check_integer("false_token_id", false, 0, vocab_size - 1)
    if (messages := (stage.get("modality_config") or {}).get("message")) is None:
        return LogitScore(true_token=true, false_token=false, chat_json=None)
    check_choice("The format of messages in modality_config", messages.get("format"), (None, "flat"))
    given = (stage.get("processing_kwargs") or {}).get("chat_template") or {}
    if not isinstance(given, dict) or not given.pop("restore_suffix", True) or given.keys() & set(_NOT_FOR_A_TEMPLATE):
        raise InputError(f"chat_template={given!r:.80} in processing_kwargs may hold only the template's variables.")
    return LogitScore(true_token=true, false_token=false, chat_json=json.dumps(given, sort_keys=True))


def as_pylate(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of Stanford's checkpoints, under PyLate's keys."""
    return {
        "query_prefix": f"{metadata.get('query_token_id') or '[unused0]'} ",
        "document_prefix": f"{metadata.get('doc_token_id') or '[unused1]'} ",
        "query_length": metadata.get("query_maxlen"),
        "document_length": metadata.get("doc_maxlen"),
        "attend_to_mask_tokens": metadata.get("attend_to_mask_tokens"),
        "skiplist_words": None if metadata.get("mask_punctuation", True) else [],
    }


def with_markers(prompts: Mapping[str, str], settings: Mapping[str, Any]) -> dict[str, str]:
    """PyLate keeps the markers apart from the prompts."""
    marked = dict(prompts)
    for task in ("query", "document"):
        if not isinstance(marker := settings.get(f"{task}_prefix") or "", str):
            raise InputError(f"{task}_prefix must be a text.")
        marked[task] = marker + marked.get(task, "").removeprefix(marker)
    return marked


def read_colbert(
    settings: Mapping[str, Any], stage: Mapping[str, Any], mask: Mapping[str, Any] | None, limit: int
) -> Colbert:
    """`mask` is a MultiVectorMask's settings. Without one, the folder is PyLate's, and `settings` has it all."""
    given = {key: settings.get(key) for key in _LENGTHS}
    if mask is None and "query_expansion" not in settings and settings.get("do_query_expansion") is not False:
        attends = settings.get("attend_to_expansion_tokens", settings.get("attend_to_mask_tokens"))
        given["query_expansion"] = {"strategy": "fixed", "attend": bool(attends), "length": given["query_length"] or 32}
    given |= {key: stage[key] for key in _LENGTHS if stage.get(key) is not None}
    query, document = (
        None if given[key] is None else min(check_integer(key, given[key], 3), limit) for key in _LENGTHS[:2]
    )
    expansion, expanded = given["query_expansion"] or {}, None
    if not isinstance(expansion, dict):
        raise InputError("query_expansion must be a JSON object.")
    if expansion:
        check_choice("The strategy of query_expansion", expansion.get("strategy"), ("fixed", "min"))
        expanded = check_integer("The length of query_expansion", expansion.get("length"), 3, limit)
        query = expanded if expansion["strategy"] == "fixed" else query and max(query, expanded)

    skipped = settings.get("skiplist_words") if mask is None else mask.get("skiplist_words") or []
    if not isinstance(skipped := list(string.punctuation) if skipped is None else skipped, list):
        raise InputError("skiplist_words must be a list.")
    check_choice("skiplist_tasks", (mask or {}).get("skiplist_tasks"), (None, "document", ["document"]))
    return Colbert(
        query_length=query,
        document_length=document,
        expanded_length=expanded,
        expansion_token=None if expansion.get("token") is None else str(expansion["token"]),
        attends_to_expansion=bool(expansion.get("attend")),
        skipped=tuple(map(str, skipped)),
    )
