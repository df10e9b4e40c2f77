"""Reading one result's tokens as its text, reasoning and tool calls."""

from collections.abc import Mapping, Sequence

from jaxformers.decoding.transcript import Transcript
from jaxformers.replies.parser import Parser, Parts


class Reader:
    def __init__(
        self,
        transcript: Transcript,
        parser: Parser | None = None,
        controls: Mapping[int, str] = {},
        ends: Mapping[int, str] = {},
    ) -> None:
        """`controls` and `ends` spell the control tokens and the end tokens."""
        self.transcript, self._parser, self._controls, self._ends = transcript, parser, controls, ends

    def add(self, token_ids: Sequence[int], finish_reason: str | None = None) -> Parts:
        """What these further tokens settle. The last come with a reason."""
        transcript, parser = self.transcript, self._parser
        if parser is None:
            return Parts(transcript.add(token_ids, final=finish_reason is not None))
        text = ""
        for token in token_ids:
            text += transcript.add([token], final=False)
            if token in self._controls and token not in self._ends:
                parser.note_token(transcript.length - len(self._controls[token]))
        if finish_reason is None:
            return parser.add(text)
        end_token = self._ends.get(token_ids[-1], "") if finish_reason == "stop" else None
        return parser.finish(text + transcript.add([], final=True), end_token)
