"""What a long prompt costs a stream that is running, and what its cached pages save the chat's next turn."""

import asyncio
import time
from statistics import median
from typing import Any

import numpy as np
import uvloop

from benchmarks.corpus import Corpus, tokenizer
from benchmarks.serving import servers
from benchmarks.serving.chatting import MODEL
from benchmarks.serving.client import Reply, connected, request

LONG_TOKENS, CHAT_TOKENS, STREAM_TOKENS = 4000, 2000, 500
_HEAD_START_SECONDS = 1.0


async def _send(port: int, path: str, body: dict[str, Any], delay: float = 0) -> tuple[float, Reply]:
    await asyncio.sleep(delay)
    async with connected(port) as connection:
        sent = time.perf_counter()
        return sent, await connection.send(request(path, body | {"temperature": 0, "stream": True}))


async def _gaps(port: int, ids: list[int], salt: str) -> tuple[float, float, float]:
    """A stream's seconds a token alone, its longest wait while the prompt is read, and how long that reading takes."""
    story = {"prompt": "Once upon a time", "max_tokens": STREAM_TOKENS, "min_tokens": STREAM_TOKENS, "logprobs": 0}
    (_, stream), (sent, reply) = await asyncio.gather(
        _send(port, "/v1/completions", story),
        _send(port, "/v1/completions", {"prompt": ids, "max_tokens": 1, "cache_salt": salt}, _HEAD_START_SECONDS),
    )
    events, read = stream.events(), reply.events()[0][0]
    arrivals = np.array([arrival for arrival, event in events for _ in event["choices"][0]["logprobs"]["tokens"]])
    # Tokens come a few at a time, so their usual gap is a mean.
    alone, gaps = arrivals[arrivals <= sent], np.diff(arrivals)
    is_meanwhile = (arrivals[1:] > sent) & (arrivals[:-1] < read)
    return np.ptp(alone) / (len(alone) - 1), gaps[is_meanwhile].max(initial=0), read - sent


async def _turns(port: int, text: str, salt: str) -> list[float]:
    """The seconds to the first token of each of two turns."""
    messages, waits = [], []
    for said in (f"Retell this: {text}", "Now say it in one sentence."):
        messages.append({"role": "user", "content": said})
        body = {"messages": messages, "max_tokens": 40, "cache_salt": salt}
        sent, reply = await _send(port, "/v1/chat/completions", body)
        waits.append(reply.events()[0][0] - sent)
        messages.append({"role": "assistant", "content": "".join(piece for _, piece in reply.chat_pieces())})
    return waits


def measure(corpus: Corpus, dtype: str, rounds: int, *, with_peers: bool) -> None:
    ids = corpus.tokens(MODEL, LONG_TOKENS)
    with servers.ours([MODEL], dtype) as server:
        gaps = [uvloop.run(_gaps(server.port, ids, f"gaps {turn}")) for turn in range(rounds)]
        text = tokenizer(MODEL).decode(ids[:CHAT_TOKENS])
        turns = [uvloop.run(_turns(server.port, text, f"turns {turn}")) for turn in range(rounds)]
    first, second = 1000 * np.median(turns, 0)
    usual, longest = 1000 * median(gap for gap, _, _ in gaps), 1000 * max(wait for _, wait, _ in gaps)
    print(f"\nSmolLM2 in {dtype}. A stream gets a token every {usual:.1f} ms.")
    print(f"Beside it, {LONG_TOKENS} tokens are read in {median(seconds for *_, seconds in gaps):.1f} s.")
    print(f"Meanwhile its longest wait is {longest:.0f} ms, or {longest / usual:.1f} gaps.")
    print(f"A chat of {CHAT_TOKENS} tokens starts in {first:.0f} ms.")
    print(f"Its next turn starts in {second:.0f} ms, or {second / first:.1%} of that.")
