"""transformers' tokenizer classes, as far as they decide what a checkpoint's files leave open."""

from typing import Literal, NamedTuple

Stages = Literal[
    "bert",
    "mpnet",
    "gpt2",
    "roberta",
    "clip",
    "xlm-roberta",
    "camembert",
    "albert",
    "ctrl",
    "llama",
    "qwen2",
    "gpt-neox",
    "t5",
    "marian",
]


class TokenizerClass(NamedTuple):
    names: tuple[str, ...]  # Without "Fast". A saved copy gets the first.
    model_types: tuple[str, ...]  # Those that have this class when no file names one.
    stages: Stages | None  # Which steps it builds anew. With None, tokenizer.json stands as it is.
    tokens: dict[str, str]  # Its default special tokens.
    segments: bool = False  # Whether it gives token_type_ids by default.
    more_tokens: tuple[str, ...] = ()  # Its default special tokens that have no role.
    mask_takes_spaces: bool = False  # Whether a mask token that no file describes takes the spaces before it.
    pads_left: bool = False

    @property
    def has_case_setting(self) -> bool:
        return self.stages in ("bert", "mpnet", "albert")


_BERT = {"unk": "[UNK]", "sep": "[SEP]", "pad": "[PAD]", "cls": "[CLS]", "mask": "[MASK]"}
_GPT2 = dict.fromkeys(["bos", "eos", "unk"], "<|endoftext|>")
_ROBERTA = {"bos": "<s>", "eos": "</s>", "unk": "<unk>", "sep": "</s>", "pad": "<pad>", "cls": "<s>", "mask": "<mask>"}
_MPNET = _ROBERTA | {"unk": "[UNK]"}
_ALBERT = _BERT | {"bos": "[CLS]", "eos": "[SEP]", "unk": "<unk>", "pad": "<pad>"}
_CLIP = _GPT2 | {"bos": "<|startoftext|>", "pad": "<|endoftext|>"}
_T5 = {"eos": "</s>", "unk": "<unk>", "pad": "<pad>"}
_UNUSED = ("<s>NOTUSED", "</s>NOTUSED", "<unk>NOTUSED")

CLASSES = (
    TokenizerClass(("BertTokenizer", "ElectraTokenizer"), ("bert", "electra"), "bert", _BERT, segments=True),
    TokenizerClass(("DistilBertTokenizer",), ("distilbert",), "bert", _BERT),
    TokenizerClass(("MPNetTokenizer",), ("mpnet",), "mpnet", _MPNET, mask_takes_spaces=True),
    TokenizerClass(("GPT2Tokenizer",), ("gpt2",), "gpt2", _GPT2),
    TokenizerClass(("RobertaTokenizer", "BartTokenizer"), ("roberta", "bart"), "roberta", _ROBERTA),
    TokenizerClass(("XLMRobertaTokenizer",), ("xlm-roberta",), "xlm-roberta", _ROBERTA),
    TokenizerClass(
        ("CamembertTokenizer",), ("camembert",), "camembert", _ROBERTA, more_tokens=_UNUSED, mask_takes_spaces=True
    ),
    TokenizerClass(("AlbertTokenizer",), ("albert",), "albert", _ALBERT),
    TokenizerClass(("CLIPTokenizer",), ("clip", "clip_text_model"), "clip", _CLIP),
    TokenizerClass(("CTRLTokenizer",), ("ctrl",), "ctrl", {"unk": "<unk>"}),
    TokenizerClass(("LlamaTokenizer",), (), "llama", {"bos": "<s>", "eos": "</s>", "unk": "<unk>"}, pads_left=True),
    TokenizerClass(
        ("Qwen2Tokenizer",), ("qwen2", "qwen3"), "qwen2", dict.fromkeys(["eos", "unk", "pad"], _GPT2["eos"])
    ),
    TokenizerClass(("GPTNeoXTokenizer",), ("gpt_neox",), "gpt-neox", _GPT2 | {"pad": "<|padding|>"}),
    TokenizerClass(("T5Tokenizer", "MT5Tokenizer"), ("t5", "mt5"), "t5", _T5),
    TokenizerClass(("MarianTokenizer",), ("marian",), "marian", _T5),
    TokenizerClass(("TokenizersBackend", "PreTrainedTokenizer", "PythonBackend"), ("modernbert", "mistral"), None, {}),
)
# For these, transformers takes the usual class whatever the files name.
DISTRUSTED_MODEL_TYPES = ("modernbert", "mistral", "qwen2")

BY_NAME = {name: row for row in CLASSES for name in row.names}
BY_MODEL_TYPE = {model_type: row for row in CLASSES for model_type in row.model_types}
