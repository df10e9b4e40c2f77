"""The supported architectures, by the `model_type` of their config."""

from jaxformers.models.architecture import Architecture
from jaxformers.models.families.bert import BERT
from jaxformers.models.families.ctrl import CTRL
from jaxformers.models.families.distilbert import DISTILBERT
from jaxformers.models.families.gpt2 import GPT_2
from jaxformers.models.families.roberta import ROBERTA, XLM_ROBERTA

ARCHITECTURES: dict[str, Architecture] = {
    "bert": BERT,
    "roberta": ROBERTA,
    "xlm-roberta": XLM_ROBERTA,
    "distilbert": DISTILBERT,
    "gpt2": GPT_2,
    "ctrl": CTRL,
}
