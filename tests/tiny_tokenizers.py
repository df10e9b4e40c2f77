"""Tiny tokenizers that need no transformers to write, and that it can load. Every id is below 300."""

import json
import string

from jaxformers.text.backend import BYTE_ALPHABET

_LETTERS, _DIGITS, _MARKS = string.ascii_lowercase, string.digits, ".,:?!"
_BERT_ROLES = {"pad": "[PAD]", "unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"}
_WORD_PIECES = [*_LETTERS, *_DIGITS, *(f"##{piece}" for piece in _LETTERS + _DIGITS), *_MARKS, "the", "cat"]


def write_mpnet(folder):
    _write_words(folder, ["<s>", "<pad>", "</s>", "<unk>", "[UNK]", *_WORD_PIECES, "<mask>"], "MPNetTokenizer")


def write_electra(folder):
    _write_words(folder, [*_BERT_ROLES.values(), *_WORD_PIECES], "ElectraTokenizer")


def write_modernbert(folder):
    """As in the real one, runs of spaces are added tokens, and the mask takes the spaces before it."""
    merges = [["\u0120", letter] for letter in _LETTERS]
    tokens = [*_BERT_ROLES.values(), *BYTE_ALPHABET, *map("".join, merges)]
    added = [_added(id, token, lstrip=token == "[MASK]") for id, token in enumerate(_BERT_ROLES.values())]
    added += [_added(id, run, special=False) for id, run in enumerate(["   ", "  "], len(tokens))]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    _write_spec(
        folder,
        {"type": "BPE", "vocab": {token: id for id, token in enumerate(tokens)}, "merges": merges},
        added_tokens=added,
        normalizer={"type": "NFC"},
        pre_tokenizer=byte_level,
        post_processor=_template("[CLS] A [SEP]", "[CLS] A [SEP] B [SEP]", {"[CLS]": 2, "[SEP]": 3}),
        decoder=byte_level,
    )
    roles = {f"{role}_token": token for role, token in _BERT_ROLES.items()}
    _write_config(folder, "PreTrainedTokenizerFast", model_input_names=["input_ids", "attention_mask"], **roles)


def write_albert(folder):
    template = _template("[CLS] A [SEP]", "[CLS] A [SEP] B:1 [SEP]:1", {"[CLS]": 2, "[SEP]": 3})
    _write_unigram(folder, ["<pad>", "<unk>", "[CLS]", "[SEP]", "[MASK]"], _LETTERS + '"', template)
    _write_config(folder, "AlbertTokenizer")


def write_camembert(folder):
    special = ["<s>NOTUSED", "<pad>", "</s>NOTUSED", "<unk>", "<unk>NOTUSED", "<s>", "</s>", "<mask>"]
    template = _template("<s> A </s>", "<s> A </s> </s> B </s>", {"<s>": 5, "</s>": 6})
    _write_unigram(folder, special, string.ascii_letters + "\xe9", template)
    _write_config(folder, "CamembertTokenizer")


def write_clip(folder):
    """The older files. There is no room for every byte twice, so some bytes beyond ASCII are unknown."""
    symbols = [*BYTE_ALPHABET[33:127], *BYTE_ALPHABET[128:176], *BYTE_ALPHABET[195:197], *BYTE_ALPHABET[226:228]]
    merges = [("t", "h"), ("th", "e</w>"), ("c", "a"), ("ca", "t</w>"), ("a", "b</w>"), ("'", "s</w>")]
    tokens = [*symbols, *(symbol + "</w>" for symbol in symbols), *map("".join, merges)]
    tokens += ["<|startoftext|>", "<|endoftext|>"]
    (folder / "vocab.json").write_text(json.dumps({token: id for id, token in enumerate(tokens)}))
    (folder / "merges.txt").write_text("#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in merges))
    _write_config(folder, "CLIPTokenizer")


def write_llama(folder):
    """As in Llama 2's file: a normalizer marks the spaces, and whatever has no token is spelt in bytes."""
    merges = [["\u2581", letter] for letter in "tcah"] + [["\u2581t", "h"], ["\u2581th", "e"], ["a", "t"]]
    special = ["<unk>", "<s>", "</s>"]
    tokens = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), "\u2581", *_LETTERS, *map("".join, merges)]
    model = {"type": "BPE", "vocab": {token: id for id, token in enumerate(tokens)}, "merges": merges}
    marked = [{"type": "Prepend", "prepend": "\u2581"}, _replace(" ", "\u2581")]
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    spelt = [_replace("\u2581", " "), {"type": "ByteFallback"}, {"type": "Fuse"}, strip]
    _write_spec(
        folder,
        model | {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True},
        added_tokens=[_added(id, token) for id, token in enumerate(special)],
        normalizer={"type": "Sequence", "normalizers": marked},
        pre_tokenizer=None,
        post_processor=_template("<s> A", "<s> A <s>:1 B:1", {"<s>": 1}),
        decoder={"type": "Sequence", "decoders": spelt},
    )
    chat = (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}{{ ' ' + m.content + eos_token }}"
        "{% else %}{{ m.role[0] + m.content + 'z' }}{% endif %}{% endfor %}"
    )
    _write_config(folder, "LlamaTokenizer", bos_token="<s>", eos_token="</s>", unk_token="<unk>", chat_template=chat)


def write_gemma(folder):
    merges = [["\u2581", letter] for letter in "tcah"] + [["\u2581t", "h"], ["a", "t"], ["\u2581", "\u2581"]]
    special = ["<pad>", "<bos>", "<eos>", "<unk>", "<mask>"]
    tokens = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), "\u2581", *_LETTERS, *map("".join, merges)]
    _write_spec(
        folder,
        {"type": "BPE", "vocab": {token: id for id, token in enumerate(tokens)}, "merges": merges},
        added_tokens=[_added(id, token) for id, token in enumerate(special)],
        post_processor=_template("<bos> A", "<bos> A <bos>:1 B:1", {"<bos>": 1}),
    )
    _write_config(folder, "GemmaTokenizer")


def write_deberta(folder):
    template = _template("[CLS] A [SEP]", "[CLS] A [SEP] B:1 [SEP]:1", {"[CLS]": 1, "[SEP]": 2})
    _write_unigram(folder, ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]"], string.ascii_letters, template, "[UNK]")
    _write_config(folder, "DebertaV2Tokenizer")


LANGUAGES = ["eng_Latn", "fra_Latn", "deu_Latn"]


def write_nllb(folder):
    merges = [["\u2581", letter] for letter in _LETTERS] + [["\u2581t", "h"], ["a", "t"]]
    tokens = ["<s>", "<pad>", "</s>", "<unk>", "\u2581", *string.ascii_letters, *_MARKS, *map("".join, merges)]
    tokens += [*(f"\u2581w{number}" for number in range(len(tokens), 296)), *LANGUAGES, "<mask>"]
    _write_spec(
        folder,
        {"type": "BPE", "vocab": {token: id for id, token in enumerate(tokens)}, "merges": merges},
        added_tokens=[_added(id, token, token == "<mask>") for id, token in enumerate(tokens) if not 4 <= id < 296],
    )
    _write_config(folder, "NllbTokenizer", additional_special_tokens=LANGUAGES)


def write_t5(folder):
    template = _template("A </s>", "A </s> B </s>", {"</s>": 1})
    _write_unigram(folder, ["<pad>", "</s>", "<unk>"], string.ascii_letters, template)
    _write_config(folder, "T5Tokenizer", extra_ids=2)


def write_marian(folder):
    """The two languages split "the cat" differently, and the vocabulary lacks one of their pieces."""
    letters = [*_LETTERS, *_MARKS, "\u2581", *(f"\u2581{letter}" for letter in _LETTERS)]
    for name, word in (("source.spm", "\u2581the"), ("target.spm", "\u2581cat")):
        write_sentencepiece(folder / name, [*letters, word, "zz"])
    tokens = ["</s>", "<unk>", ">>fr<<", "\u2581cat", *reversed(letters), "\u2581the", "\xe9"]
    tokens += [*(f"\u2581w{number}" for number in range(len(tokens), 299)), "<pad>"]
    (folder / "vocab.json").write_text(json.dumps({token: id for id, token in enumerate(tokens)}))
    _write_config(folder, "MarianTokenizer", source_lang="en", target_lang="de")


def write_sentencepiece(path, pieces):
    from sentencepiece import sentencepiece_model_pb2

    model = sentencepiece_model_pb2.ModelProto()
    model.pieces.add(piece="<unk>", type="UNKNOWN")
    for at, piece in enumerate(pieces):
        model.pieces.add(piece=piece, score=-3 - at / 128)
    path.write_bytes(model.SerializeToString())


def _replace(old, new):
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _write_words(folder, words, name):
    (folder / "vocab.txt").write_text("\n".join(words) + "\n")
    _write_config(folder, name)


def _write_unigram(folder, special, letters, template, unknown="<unk>"):
    pieces = [*letters, *_DIGITS, *_MARKS, *(f"\u2581{word}" for word in ["", *letters, "the", "cat"])]
    # Unequal scores leave no ties between two ways to split a word.
    vocab = [[token, 0.0] for token in special] + [[piece, -3 - at / 128] for at, piece in enumerate(pieces)]
    spaces = {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": "always", "split": True}
    _write_spec(
        folder,
        {"type": "Unigram", "unk_id": special.index(unknown), "vocab": vocab, "byte_fallback": False},
        added_tokens=[_added(id, token, lstrip=token == "<mask>") for id, token in enumerate(special)],
        normalizer=None,
        pre_tokenizer={"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, spaces]},
        post_processor=template,
        decoder=spaces,
    )


def _added(id, token, lstrip=False, special=True):
    flags = {"single_word": False, "lstrip": lstrip, "rstrip": False, "normalized": not special, "special": special}
    return {"id": id, "content": token, **flags}


def _template(single, pair, ids):
    """In `single` and `pair`, A and B are the texts, and ":1" marks the second segment."""

    def slot(word):
        name, _, segment = word.partition(":")
        return {"SpecialToken" if name in ids else "Sequence": {"id": name, "type_id": int(segment or 0)}}

    return {
        "type": "TemplateProcessing",
        "single": [slot(word) for word in single.split()],
        "pair": [slot(word) for word in pair.split()],
        "special_tokens": {token: {"id": token, "ids": [id], "tokens": [token]} for token, id in ids.items()},
    }


def _write_spec(folder, model, **stages):
    (folder / "tokenizer.json").write_text(json.dumps({"version": "1.0", **stages, "model": model}))


def _write_config(folder, name, **config):
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": name, **config}))


NEW_TOKENIZERS = {
    "mpnet": write_mpnet,
    "modernbert": write_modernbert,
    "albert": write_albert,
    "electra": write_electra,
    "camembert": write_camembert,
    "clip_text_model": write_clip,
    "deberta-v2": write_deberta,
}
