"""How a recipe's prompts bear on a row, in a runner and in training alike."""

import numpy as np

from jaxformers.models.embedding import Recipe
from jaxformers.text.tokenizer import Tokenizer, codec_of


def unpooled_tokens(recipe: Recipe, prompt: str, tokenizer: Tokenizer | None) -> np.int32:
    """How many of a prompted row's first tokens the pooling leaves out."""
    if not prompt or recipe.include_prompt or tokenizer is None:
        return np.int32(0)
    ids = tokenizer.encode(prompt)
    return np.int32(len(ids) - (ids[-1] in codec_of(tokenizer).special_ids))


def retrieval_prompts(recipe: Recipe) -> tuple[str, str]:
    """For queries and for documents, by the names that sentence-transformers looks for, or else the default prompt."""
    prompts = dict(recipe.prompts)
    query = prompts.get("query")
    documents = [prompts[name] for name in ("document", "passage", "corpus") if name in prompts]
    document = max(documents, key=bool, default=None)
    if not (query or document):  # sentence-transformers saves an empty prompt under each name.
        return recipe.default_prompt, recipe.default_prompt
    return recipe.default_prompt if query is None else query, recipe.default_prompt if document is None else document
