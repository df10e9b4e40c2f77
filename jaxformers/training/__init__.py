"""Fine-tuning with optax, on the same forward pass: `fit`, the step and losses that it is made of, and LoRA."""

from jaxformers.training.evaluation import evaluate
from jaxformers.training.loop import FitResult, fit
from jaxformers.training.lora import add_lora, load_lora, merge_lora, save_lora
from jaxformers.training.losses import classification_loss, contrastive_loss, next_token_loss, token_loss
from jaxformers.training.step import make_step, trainable

__all__ = [
    "FitResult",
    "add_lora",
    "classification_loss",
    "contrastive_loss",
    "evaluate",
    "fit",
    "load_lora",
    "make_step",
    "merge_lora",
    "next_token_loss",
    "save_lora",
    "token_loss",
    "trainable",
]
