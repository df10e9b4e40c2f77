"""The supported architectures, by the `model_type` of their config."""

from jaxformers.models.architecture import Architecture
from jaxformers.models.families.albert import ALBERT
from jaxformers.models.families.bart import BART, MARIAN
from jaxformers.models.families.bert import BERT
from jaxformers.models.families.clip import CLIP_TEXT
from jaxformers.models.families.clip_vision import CLIP_VISION
from jaxformers.models.families.ctrl import CTRL
from jaxformers.models.families.deberta import DEBERTA_V2
from jaxformers.models.families.dinov2 import DINOV2
from jaxformers.models.families.distilbert import DISTILBERT
from jaxformers.models.families.electra import ELECTRA
from jaxformers.models.families.gemma import GEMMA3_TEXT
from jaxformers.models.families.gpt2 import GPT_2
from jaxformers.models.families.gpt_neox import GPT_NEOX
from jaxformers.models.families.granite import GRANITE, GRANITE_HYBRID
from jaxformers.models.families.gte import GTE
from jaxformers.models.families.llama import LLAMA, MISTRAL
from jaxformers.models.families.m2m_100 import M2M_100
from jaxformers.models.families.modernbert import MODERNBERT
from jaxformers.models.families.mpnet import MPNET
from jaxformers.models.families.nomic import NOMIC_BERT
from jaxformers.models.families.olmo import OLMO2
from jaxformers.models.families.phi import PHI3
from jaxformers.models.families.qwen import QWEN2, QWEN3
from jaxformers.models.families.qwen3_5 import QWEN3_5_TEXT
from jaxformers.models.families.qwen3_moe import QWEN3_MOE
from jaxformers.models.families.roberta import CAMEMBERT, ROBERTA, XLM_ROBERTA
from jaxformers.models.families.smollm3 import SMOLLM3
from jaxformers.models.families.t5 import MT5, T5
from jaxformers.models.families.vit import VIT
from jaxformers.models.families.whisper import WHISPER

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
    "deberta-v2": DEBERTA_V2,
    "nomic_bert": NOMIC_BERT,
    "gte": GTE,
    "llama": LLAMA,
    "mistral": MISTRAL,
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "qwen3_moe": QWEN3_MOE,
    "qwen3_5_text": QWEN3_5_TEXT,
    "gpt_neox": GPT_NEOX,
    "gemma3_text": GEMMA3_TEXT,
    "phi3": PHI3,
    "granite": GRANITE,
    "granitemoehybrid": GRANITE_HYBRID,
    "smollm3": SMOLLM3,
    "olmo2": OLMO2,
    "t5": T5,
    "mt5": MT5,
    "bart": BART,
    "marian": MARIAN,
    "m2m_100": M2M_100,
    "whisper": WHISPER,
    "vit": VIT,
    "dinov2": DINOV2,
    "clip_vision_model": CLIP_VISION,
}
WHOLES = {whole: name for name, family in ARCHITECTURES.items() for whole in family.part_of}
"""The `model_type` of each checkpoint that holds one of those under another, and the one that it holds."""
TOWERS = {whole: family.tower_of[whole] for family in ARCHITECTURES.values() for whole in family.tower_of}
"""Those of them that also hold an image tower."""
