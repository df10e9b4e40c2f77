"""Looking inside a model: capturing and replacing its activations, and plotting what is found."""

from jaxformers.inspection.activations import activation_names, logit_lens, probe
from jaxformers.inspection.plots import plot_attention, plot_parity, plot_token_scores

__all__ = ["activation_names", "logit_lens", "plot_attention", "plot_parity", "plot_token_scores", "probe"]
