"""OpenAI's protocol: its errors, the list of models, and embeddings."""

import base64
import time
from typing import Any, Literal

import numpy as np
from jaxtyping import Float

from jaxformers.runners.embedder import Embedder
from jaxformers.serving import answers
from jaxformers.serving.bodies import Body, Count, Several, TokenIds, as_list
from jaxformers.serving.catalog import Catalog
from jaxformers.serving.refusals import Refusal
from jaxformers.serving.routes import Embedding, Get, Post, Work, require_dense
from jaxformers.serving.settings import Settings

Inputs = str | Several[str] | TokenIds | Several[TokenIds]

_STARTED = int(time.time())
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error", 500: "server_error"}


def error_shape(refusal: Refusal) -> answers.OpenAIError:
    kind = _ERROR_TYPES.get(refusal.status, "invalid_request_error")
    return {"error": {"message": refusal.message, "type": kind, "param": refusal.field, "code": refusal.code}}


class EmbeddingsBody(Body):
    harmless = frozenset({"user"})

    input: Inputs
    model: str | None = None
    dimensions: Count | None = None
    encoding_format: Literal["float", "base64"] | None = None


def embeddings(body: EmbeddingsBody, work: Work) -> Embedding:
    """OpenAI: a vector of unit length for each input."""
    embedder, inputs = work.runner(Embedder, body.model, cuts_texts=work.settings.truncate), as_list(body.input)
    require_dense(embedder)
    work.settings.check_inputs(len(inputs), "input")
    if not isinstance(inputs[0], str) and not work.settings.accept_token_ids:
        raise Refusal(
            400,
            "`input` holds token ids, which may be another tokenizer's. Send text: in LangChain, set "
            "check_embedding_ctx_length=False. For this model's own ids, start the server with --accept-token-ids.",
            field="input",
        )

    def reply(vectors: np.ndarray) -> Any:
        encoded = map(_base64, vectors) if body.encoding_format == "base64" else vectors.tolist()
        return {
            "object": "list",
            "data": [{"object": "embedding", "index": at, "embedding": one} for at, one in enumerate(encoded)],
            "model": work.model_name,
            "usage": {"prompt_tokens": work.tokens_read, "total_tokens": work.tokens_read},
        }

    return Embedding(embedder, inputs, {"dimensions": body.dimensions, "normalize": True}, reply)


def _base64(vector: Float[np.ndarray, " width"]) -> str:
    return base64.b64encode(vector.astype("<f4", copy=False).tobytes()).decode()


def models(catalog: Catalog, settings: Settings) -> Any:
    """OpenAI: the models that are served."""
    return {"object": "list", "data": [model(catalog, settings, name) for name in catalog.names]}


def model(catalog: Catalog, settings: Settings, name: str) -> Any:
    """OpenAI: one model that is served."""
    if name not in catalog.names:
        message = f"This server has no model named {name!r:.100}. It serves {', '.join(catalog.names)}."
        raise Refusal(404, message, field="model", code="model_not_found")
    return {"id": name, "object": "model", "created": _STARTED, "owned_by": "jaxformers"}


ROUTES: list[Get | Post] = [
    Post("/v1/embeddings", EmbeddingsBody, embeddings, answers.Embeddings, error_shape, is_gathered=True),
    # Text Embeddings Inference has it here too.
    Post("/embeddings", EmbeddingsBody, embeddings, answers.Embeddings, error_shape, is_gathered=True),
    Get("/v1/models", models, answers.Models, error_shape),
    Get("/v1/models/{name:path}", model, answers.Model, error_shape),
]
