"""What the operator decides: who may ask, and for how much. It needs no extra, so `--help` can show it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from jaxformers.serving.refusals import Refusal


@dataclass(frozen=True, kw_only=True)
class Settings:
    api_key: str | None = field(default=None, repr=False)
    accept_token_ids: bool = False
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Further names for the models."""
    allowed_hosts: Sequence[str] = ()
    allowed_origins: Sequence[str] = ()
    truncate: bool = False
    max_audio_mb: int = 25
    max_audio_seconds: int = 3600
    max_body_mb: int = 8
    max_inputs: int = 2048
    max_new_tokens: int = 32_768
    max_requests: int = 256
    patience_seconds: float = 60
    """How long a client may take to send its body, or to make room for more of its answer."""

    def check_inputs(self, count: int, name: str) -> None:
        if count > self.max_inputs:
            message = f"The request has {count} inputs, but the limit is {self.max_inputs}. Send several requests."
            raise Refusal(413, message, field=name)

    def length(self, stated: int | None, default: int, count: int, name: str) -> int:
        """The most new tokens of each of so many texts."""
        length = max(min(default, self.max_new_tokens // count), 1) if stated is None else stated
        if count * length > self.max_new_tokens:
            message = f"The request asks for up to {count * length} new tokens in all, but the limit is"
            raise Refusal(413, f"{message} {self.max_new_tokens}. Lower `{name}`.", field=name)
        return length

    def check_pairs(self, firsts: Sequence[str], seconds: Sequence[str], name: str) -> None:
        """Each of `firsts` is read with each of `seconds`, so a small body can stand for a vast amount of text."""
        self.check_inputs(len(firsts) * len(seconds), name)
        size = sum(map(len, firsts)) * len(seconds) + sum(map(len, seconds)) * len(firsts)
        if size > (most := self.max_body_mb * 1_000_000):
            raise Refusal(413, f"The pairs have {size} characters in all, but the limit is {most}.", field=name)
