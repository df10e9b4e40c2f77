"""The routes of Text Embeddings Inference that go token by token."""

import itertools

from jaxformers.runners.embedder import Embedder, choose_prompt, token_states
from jaxformers.runners.runner import Runner
from jaxformers.serving.answers import Token
from jaxformers.serving.bodies import Body, Several, TokenIds, as_list
from jaxformers.serving.catalog import tokenizer_of
from jaxformers.serving.openai import Inputs
from jaxformers.serving.refusals import Refusal
from jaxformers.serving.routes import Post, Work
from jaxformers.serving.tei import TOO_LONG, Cutting, error_shape
from jaxformers.text.codec import Codec
from jaxformers.text.tokenizer import codec_of

# Both answers are many times the size of their bodies.
_MOST_CHARACTERS, _MOST_NUMBERS = 250_000, 5_000_000


class TokenizeBody(Body):
    inputs: str | Several[str]
    model: str | None = None
    add_special_tokens: bool | None = None
    prompt_name: str | None = None


class DecodeBody(Body):
    ids: TokenIds | Several[TokenIds]
    model: str | None = None
    skip_special_tokens: bool | None = None


class EmbedAllBody(Cutting):
    inputs: Inputs
    model: str | None = None
    prompt_name: str | None = None


def tokenize(body: TokenizeBody, work: Work) -> list[list[Token]]:
    """Text Embeddings Inference: each text's tokens, with the UTF-8 bytes at which they start and stop."""
    runner, texts = work.runner(Runner, body.model or work.catalog.main_name), as_list(body.inputs)
    work.settings.check_inputs(len(texts), "inputs")
    prompt = choose_prompt(runner.model, None, body.prompt_name)
    if (size := sum(len(prompt + text) for text in texts)) > _MOST_CHARACTERS:
        raise Refusal(413, f"The texts have {size} characters, but the limit is {_MOST_CHARACTERS}.", field="inputs")
    codec = codec_of(tokenizer_of(runner))
    return [_tokens(prompt + text, codec, body.add_special_tokens is not False) for text in texts]


def _tokens(text: str, codec: Codec, adds_special_tokens: bool) -> list[Token]:
    template = codec.template(False, adds_special_tokens)
    places = [0, *itertools.accumulate(len(character.encode()) for character in text)]
    spans = template.spread([codec.aligner.spans(text)], (-1, -1))
    return [
        Token(id=id, text=codec.pipeline.tokens[id], special=True, start=None, stop=None)
        if start < 0
        else Token(id=id, text=text[start:stop], special=False, start=places[start], stop=places[stop])
        for id, (start, stop) in zip(template.ids(codec.bare_ids([text])), spans, strict=True)
    ]


def decode(body: DecodeBody, work: Work) -> list[str]:
    """Text Embeddings Inference: the text of each list of ids, without special tokens unless they are asked for."""
    tokenizer, rows = tokenizer_of(work.runner(Runner, body.model or work.catalog.main_name)), as_list(body.ids)
    work.settings.check_inputs(len(rows), "ids")
    return [tokenizer.decode(ids, skip_special_tokens=body.skip_special_tokens is not False) for ids in rows]


def embed_all(body: EmbedAllBody, work: Work) -> list[list[list[float]]]:
    """Text Embeddings Inference: the last hidden state of each token of each input, with no pooling."""
    embedder, inputs = body.runner(Embedder, body.model, work), as_list(body.inputs)
    work.settings.check_inputs(len(inputs), "inputs")
    most = _MOST_NUMBERS // embedder.model.config.hidden_size

    def check(tokens: int) -> None:
        if tokens > most:
            raise Refusal(
                413, f"The inputs have {tokens} tokens, but the limit for this model is {most}.", field="inputs"
            )

    return [states.tolist() for states in token_states(embedder, inputs, body.prompt_name, check)]


ROUTES = [
    Post("/tokenize", TokenizeBody, tokenize, list[list[Token]], error_shape),
    Post("/decode", DecodeBody, decode, list[str], error_shape),
    Post("/embed_all", EmbedAllBody, embed_all, list[list[list[float]]], error_shape, TOO_LONG),
]
