"""The fields that OpenAI's routes for generation share, and the options of `generate` that they stand for."""

from typing import Annotated, Any

from pydantic import Field

from jaxformers.serving.bodies import Body, Listed
from jaxformers.serving.refusals import Refusal
from jaxformers.serving.structure import PlainFormat, SchemaFormat

Length = Annotated[int, Field(ge=0, lt=2**31)]
Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Biases = dict[Annotated[str, Field(pattern="^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]]

# Below this, dividing by the temperature can overflow, and only the likeliest token is ever drawn anyway.
_COLDEST = 1e-5


class StreamOptions(Body):
    harmless = frozenset({"include_obfuscation"})

    include_usage: bool | None = None


class SamplingBody(Body):
    model: str | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Share | None = None
    seed: int | None = None
    stop: str | Listed[str] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: Annotated[Biases, Field(max_length=1024)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    # OpenAI has none of the rest. They go by the names that other servers give them.
    top_k: Annotated[int, Field(ge=-1, lt=2**30)] | None = None
    min_p: Share | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    min_tokens: Length | None = None
    ignore_eos: bool | None = None
    cache_salt: Annotated[str, Field(min_length=1, max_length=1024)] | None = None

    @property
    def samples(self) -> bool:
        return (self.temperature is None or self.temperature >= _COLDEST) and self.top_p != 0

    def options(self) -> dict[str, Any]:
        """How tokens are chosen follows OpenAI's defaults, whatever the checkpoint's own settings say."""
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        stated = {
            "stop_strings": [stop for stop in stops if stop] or None,
            "sequence_bias": {(int(token),): bias for token, bias in (self.logit_bias or {}).items()} or None,
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
            "repetition_penalty": self.repetition_penalty,
            "min_new_tokens": self.min_tokens,
            "cache_salt": self.cache_salt,
        }
        # Even a None would take the place of the checkpoint's setting.
        options: dict[str, Any] = {name: value for name, value in stated.items() if value is not None}
        options |= {"do_sample": self.samples, "num_beams": 1, "num_return_sequences": 1}
        if self.samples:
            options |= {
                "temperature": self.temperature or 1.0,
                "top_p": self.top_p or 1.0,
                "top_k": max(self.top_k or 0, 0),
                "min_p": self.min_p or 0.0,
                "seed": None if self.seed is None else self.seed % 2**64,
            }
        return options | ({"eos_token_id": None} if self.ignore_eos else {})


class ChoicesBody(SamplingBody):
    """Of a completion or a chat."""

    max_tokens: Length | None = None
    max_completion_tokens: Length | None = None
    n: Annotated[int, Field(ge=1, le=128)] | None = None
    response_format: Annotated[PlainFormat | SchemaFormat, Field(discriminator="type")] | None = None

    def stated_length(self) -> int | None:
        stated = {self.max_tokens, self.max_completion_tokens} - {None}
        if len(stated) > 1:
            raise Refusal(400, "`max_tokens` and `max_completion_tokens` differ. Give one.", field="max_tokens")
        return stated.pop() if stated else None

    def options(self) -> dict[str, Any]:
        count = (self.n or 1) if self.samples else 1
        schema = None if self.response_format is None else self.response_format.json_schema
        return super().options() | {"num_return_sequences": count, "json_schema": schema}
