from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from jaxformers.decoding.endings import spelt_on
from jaxformers.decoding.options import Options
from jaxformers.decoding.requests import Job
from jaxformers.decoding.transcript import Transcript

PIECES = [b"a", b"b", b"ab", b"bab", b" ", b"", b"\xc3", b"\xa9", b"\xa9a"]
STOPS = st.lists(st.text("ab \xe9", min_size=1, max_size=4), min_size=1, max_size=3)
TOKENS = st.lists(st.integers(0, len(PIECES) - 1), max_size=12)


class Speller:
    """As much of a tokenizer as a transcript uses."""

    _codec = SimpleNamespace(spaces_after_words=False, spelling=PIECES.__getitem__)


@given(STOPS, TOKENS)
def test_a_text_stops_exactly_when_a_stop_string_has_appeared(strings, tokens):
    job, tail, text = Job(Options(stop_strings=tuple(strings)), PIECES.__getitem__), b"", b""
    for token in tokens:
        (tail, stops), text = spelt_on(job, tail, token), text + PIECES[token]
        assert stops == any(string.encode() in text for string in strings)
        if stops:
            break


@given(STOPS, TOKENS)
def test_streamed_pieces_join_to_the_text_before_the_stop(strings, tokens):
    spelt, pieces, transcript = b"", [], Transcript(Speller(), (), strings)
    for index, token in enumerate(tokens):
        spelt += PIECES[token]
        final = index == len(tokens) - 1 or any(string.encode() in spelt for string in strings)
        pieces.append(transcript.add([token], final=final))
        if final:
            break
    text = spelt.decode(errors="replace")
    assert "".join(pieces) == text[: min((text.find(s) for s in strings if s in text), default=None)]
