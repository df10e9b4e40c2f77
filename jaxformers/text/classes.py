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
    "gemma",
    "qwen3.5",
    "deberta",
    "nllb",
    "m2m",
    "whisper",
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
_QWEN = dict.fromkeys(["eos", "unk", "pad"], _GPT2["eos"])
_GEMMA = {role: f"<{role}>" for role in ("bos", "eos", "unk", "pad", "mask")}
_GENERIC = ("modernbert", "mistral", "phi3", "granite", "granitemoehybrid", "olmo2")
_UNUSED = ("<s>NOTUSED", "</s>NOTUSED", "<unk>NOTUSED")

CLASSES = (
    TokenizerClass(
        ("BertTokenizer", "ElectraTokenizer"), ("bert", "electra", "nomic_bert"), "bert", _BERT, segments=True
    ),
    TokenizerClass(("DistilBertTokenizer",), ("distilbert",), "bert", _BERT),
    TokenizerClass(("MPNetTokenizer",), ("mpnet",), "mpnet", _MPNET, mask_takes_spaces=True),
    TokenizerClass(("GPT2Tokenizer",), ("gpt2",), "gpt2", _GPT2),
    TokenizerClass(("RobertaTokenizer", "BartTokenizer"), ("roberta", "bart"), "roberta", _ROBERTA),
    TokenizerClass(("XLMRobertaTokenizer",), ("xlm-roberta", "gte"), "xlm-roberta", _ROBERTA),
    TokenizerClass(
        ("CamembertTokenizer",), ("camembert",), "camembert", _ROBERTA, more_tokens=_UNUSED, mask_takes_spaces=True
    ),
    TokenizerClass(("AlbertTokenizer",), ("albert",), "albert", _ALBERT),
    TokenizerClass(("CLIPTokenizer",), ("clip", "clip_text_model"), "clip", _CLIP),
    TokenizerClass(("CTRLTokenizer",), ("ctrl",), "ctrl", {"unk": "<unk>"}),
    TokenizerClass(("LlamaTokenizer",), (), "llama", {"bos": "<s>", "eos": "</s>", "unk": "<unk>"}, pads_left=True),
    TokenizerClass(("Qwen2Tokenizer",), ("qwen2", "qwen3", "qwen3_moe"), "qwen2", _QWEN),
    TokenizerClass(("Qwen3_5Tokenizer",), ("qwen3_5", "qwen3_5_text"), "qwen3.5", _QWEN),
    TokenizerClass(("GemmaTokenizer",), ("gemma3", "gemma3_text"), "gemma", _GEMMA, pads_left=True),
    TokenizerClass(
        ("DebertaV2Tokenizer",), ("deberta-v2",), "deberta", _BERT | {"bos": "[CLS]", "eos": "[SEP]"}, segments=True
    ),
    TokenizerClass(("NllbTokenizer",), (), "nllb", _ROBERTA, mask_takes_spaces=True),
    TokenizerClass(("M2M100Tokenizer",), ("m2m_100",), "m2m", _T5 | {"bos": "<s>", "sep": "</s>"}),
    TokenizerClass(("WhisperTokenizer",), ("whisper",), "whisper", _GPT2),
    TokenizerClass(("GPTNeoXTokenizer",), ("gpt_neox",), "gpt-neox", _GPT2 | {"pad": "<|padding|>"}),
    TokenizerClass(("T5Tokenizer", "MT5Tokenizer"), ("t5", "mt5"), "t5", _T5),
    TokenizerClass(("MarianTokenizer",), ("marian",), "marian", _T5),
    TokenizerClass(("TokenizersBackend", "PreTrainedTokenizer", "PythonBackend"), _GENERIC, None, {}),
)
# For these, transformers takes the usual class whatever the files name.
DISTRUSTED_MODEL_TYPES = (*_GENERIC, "qwen2", "qwen3_5")

BY_NAME = {name: row for row in CLASSES for name in row.names}
BY_MODEL_TYPE = {model_type: row for row in CLASSES for model_type in row.model_types}
