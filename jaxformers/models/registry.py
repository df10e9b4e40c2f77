"""The supported architectures, by the `model_type` of their config."""

from jaxformers.models.architecture import Architecture
from jaxformers.models.bert import BERT
from jaxformers.models.ctrl import CTRL
from jaxformers.models.gpt2 import GPT_2

ARCHITECTURES: dict[str, Architecture] = {"bert": BERT, "gpt2": GPT_2, "ctrl": CTRL}
