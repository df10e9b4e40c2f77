"""The supported architectures, by the `model_type` of their config."""

from jaxformers.models.architecture import Architecture
from jaxformers.models.families.albert import ALBERT
from jaxformers.models.families.bart import BART, MARIAN
from jaxformers.models.families.bert import BERT
from jaxformers.models.families.clip import CLIP_TEXT
from jaxformers.models.families.ctrl import CTRL
from jaxformers.models.families.distilbert import DISTILBERT
from jaxformers.models.families.electra import ELECTRA
from jaxformers.models.families.gpt2 import GPT_2
from jaxformers.models.families.gpt_neox import GPT_NEOX
from jaxformers.models.families.llama import LLAMA, MISTRAL
from jaxformers.models.families.modernbert import MODERNBERT
from jaxformers.models.families.mpnet import MPNET
from jaxformers.models.families.qwen import QWEN2, QWEN3
from jaxformers.models.families.roberta import CAMEMBERT, ROBERTA, XLM_ROBERTA
from jaxformers.models.families.t5 import MT5, T5

ARCHITECTURES: dict[str, Architecture] = {
    "bert": BERT,
    "roberta": ROBERTA,
    "xlm-roberta": XLM_ROBERTA,
    "distilbert": DISTILBERT,
    "gpt2": GPT_2,
    "ctrl": CTRL,
    "camembert": CAMEMBERT,
    "mpnet": MPNET,
    "modernbert": MODERNBERT,
    "albert": ALBERT,
    "electra": ELECTRA,
    "clip_text_model": CLIP_TEXT,
    "llama": LLAMA,
    "mistral": MISTRAL,
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "gpt_neox": GPT_NEOX,
    "t5": T5,
    "mt5": MT5,
    "bart": BART,
    "marian": MARIAN,
}
