"""Tiny chat models for each form of tool calls, and a way to put words in their mouths."""

import importlib.util
import json
from pathlib import Path

import numpy as np
import pytest

import jaxformers as jf
from jaxformers.text.backend import BYTE_ALPHABET

SPECIAL = ["<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|python_tag|>"]
SPECIAL += ["<s>", "</s>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[ARGS]"]
MARKUP = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
_MERGES = [['"', ":"], ['"', ","], ["{", '"'], ['"', "}"], ["n", "o"], ["n", "e"], ["\u0120", '"'], ["\xc3", "\xa9"]]

_TOOLS = "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
_CHATML = (
    _TOOLS + "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}CALL{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}"
    "{% if enable_thinking is true %}<think>{% elif enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
_MISTRAL = _TOOLS + "{% for m in messages %}{% if m.role == 'assistant' %}{{ m.content }}CALLS</s>{% else %}"
_MISTRAL += "[INST]{{ m.content }}[/INST]{% endif %}{% endfor %}"
TEMPLATES = {
    "qwen": _CHATML.replace(
        "CALL",
        '<tool_call>{"name": "{{ call.function.name }}", '
        '"arguments": {{ call.function.arguments | tojson }}}</tool_call>',
    ),
    "qwen tags": _CHATML.replace(
        "CALL",
        "<tool_call><function={{ call.function.name }}>{% for key, value in call.function.arguments | items %}"
        "<parameter={{ key }}>{{ value }}</parameter>{% endfor %}</function></tool_call>",
    ),
    "llama": _TOOLS + "{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>{{ m.content }}"
    '{% for call in m.tool_calls %}{"name": "{{ call.function.name }}", "parameters": '
    "{{ call.function.arguments | tojson }}}{% endfor %}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>{% endif %}",
    "mistral list": _MISTRAL.replace(
        "CALLS",
        "{% if m.tool_calls %}[TOOL_CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson }}{% endif %}",
    ),
    "mistral": _MISTRAL.replace(
        "CALLS",
        "{% for call in m.tool_calls %}[TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}"
        "{% endfor %}",
    ),
    "its own": _CHATML.replace("CALL", "<call {{ call.function.name }}>{{ call.function.arguments | tojson }}</call>"),
}
OWN_RESPONSE_TEMPLATE = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "thinking": {"open": "<think>", "close": "</think>"},
        "tool_calls": {
            "open_pattern": r"<call (?P<name>\w+)>",
            "close": "</call>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": "<|im_end|>", "repeats": True, "join": "\n"},
    },
}
ASKED = [{"role": "user", "content": "Weather?"}]
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Tell the weather.",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"enum": ["Oslo", "Li\xe8ge"]},
                "days": {"type": "integer", "minimum": 1, "maximum": 9},
            },
            "required": ["city", "days"],
        },
    },
}
NOTE = {
    "type": "function",
    "function": {
        "name": "note",
        "description": "Keep a text.",
        "parameters": {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]},
    },
}


def write_tokenizer(folder, template, **config):
    """Bytes, a few merges, and every form's control tokens. A tiny model's table has spare rows beyond them."""
    vocab = {token: id for id, token in enumerate([*BYTE_ALPHABET, *map("".join, _MERGES)])}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": id, "content": token, "special": token in SPECIAL, **flags}
        for id, token in enumerate([*SPECIAL, *MARKUP], len(vocab))
    ]
    step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    model = {"type": "BPE", "vocab": vocab, "merges": _MERGES}
    spec = {"version": "1.0", "added_tokens": added, "pre_tokenizer": step, "decoder": step, "model": model}
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    end = next(token for token in ("<|im_end|>", "<|eot_id|>", "</s>") if token in template or token == "</s>")
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": end}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": template} | config))
    return folder


def chat_model(checkpoint, folder, form, **options):
    own = {"response_template": OWN_RESPONSE_TEMPLATE} if form == "its own" else {}
    tokenizer = jf.load_tokenizer(write_tokenizer(folder, TEMPLATES.get(form, form), **own))
    weights = checkpoint("llama", max_position_embeddings=4096, eos_token_id=299).folder
    return jf.Generator(weights, tokenizer=tokenizer, **options)


def saying(tokenizer, reply):
    """A `logits_processor` for one text, which makes a model write `reply` and end. It is a text, or ids."""
    ids = tokenizer.encode(reply, add_special_tokens=False) if isinstance(reply, str) else reply
    ids, lengths = [*ids, tokenizer.eos_token_id], []

    def force(token_ids, logits):
        lengths.append(len(token_ids))
        return np.where(np.arange(len(logits)) == ids[len(token_ids) - min(lengths)], 0, -np.inf)

    return force


def published_template(name):
    """A real checkpoint's chat template, as trl keeps it."""
    spec = importlib.util.find_spec("trl")
    if spec is None:
        pytest.skip("trl is not installed")
    return (Path(spec.origin).with_name("chat_templates") / f"{name}.jinja").read_text("utf-8")
