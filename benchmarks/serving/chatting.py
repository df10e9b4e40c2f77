"""Eight clients with staggered chats, against a fixed batch of eight and against llama.cpp's server."""

import asyncio
import contextlib
import random
import time
from statistics import median
from typing import NamedTuple

import numpy as np
import uvloop

import jaxformers as jf
from benchmarks.corpus import Corpus
from benchmarks.serving import servers
from benchmarks.serving.client import connected, request

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CLIENTS, CHATS, MEAN_TOKENS = 8, 64, 96
_STAGGER_SECONDS = 0.15


class Chat(NamedTuple):
    messages: list[dict[str, str]]
    max_tokens: int


class Turn(NamedTuple):
    tokens: int
    seconds: float
    delays: list[float]
    steady: float
    """Tokens a second from the last client's start to the last chat's."""


def _chats(corpus: Corpus, turn: int) -> list[Chat]:
    """No prompt comes twice, so an engine can keep only the template's start."""
    rng, sentences = random.Random(turn), corpus.sentences(CHATS * (turn + 1))[-CHATS:]
    prompts = (f"Write a long story that begins: {' '.join(sentence.split()[:12])}" for sentence in sentences)
    lengths = (rng.randint(MEAN_TOKENS // 2, MEAN_TOKENS * 3 // 2) for _ in sentences)
    return [Chat([{"role": "user", "content": text}], length) for text, length in zip(prompts, lengths, strict=True)]


async def _through(port: int, chats: list[Chat]) -> Turn:
    waiting, counts, delays, spans = iter(chats), [], [], []
    fields = {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}

    async def client(number: int) -> None:
        await asyncio.sleep(number * _STAGGER_SECONDS)
        for chat in waiting:
            sent = time.perf_counter()
            async with connected(port) as connection:
                reply = await connection.send(request("/v1/chat/completions", chat._asdict() | fields))
            delays.append(reply.chat_pieces()[0][0] - sent)
            counts.append(reply.events()[-1][1]["usage"]["completion_tokens"])
            spans.append((sent, time.perf_counter()))

    start = time.perf_counter()
    await asyncio.gather(*map(client, range(CLIENTS)))
    seconds, (begins, ends) = time.perf_counter() - start, np.transpose(spans)
    first, last = start + (CLIENTS - 1) * _STAGGER_SECONDS, begins.max()
    within = (ends.clip(first, last) - begins.clip(first, last)) / (ends - begins)
    return Turn(sum(counts), seconds, delays, within @ counts / (last - first))


def _in_fixed_batches(generator: jf.Generator, chats: list[Chat]) -> Turn:
    """Every row has the mean length, so that the batch is always full."""
    start = time.perf_counter()
    for first in range(0, len(chats), CLIENTS):
        prompts = [chat.messages for chat in chats[first : first + CLIENTS]]
        generator.generate(prompts, max_new_tokens=MEAN_TOKENS, min_new_tokens=MEAN_TOKENS)
    tokens, seconds = len(chats) * MEAN_TOKENS, time.perf_counter() - start
    return Turn(tokens, seconds, [], tokens / seconds)


def measure(corpus: Corpus, dtype: str, rounds: int, *, with_peers: bool) -> None:
    generator = jf.Generator(MODEL, dtype=dtype)
    generator.warm_up()
    with contextlib.ExitStack() as stack:
        running = {f"{CLIENTS} clients": stack.enter_context(servers.ours([MODEL], dtype))}
        if with_peers and servers.LLAMA_SERVER.exists():
            running[f"{CLIENTS} clients, llama.cpp"] = stack.enter_context(servers.llama(MODEL, dtype, CLIENTS))
        turns: dict[str, list[Turn]] = {name: [] for name in ("A fixed batch", *running)}
        for turn in range(rounds):
            chats = _chats(corpus, turn)
            turns["A fixed batch"].append(_in_fixed_batches(generator, chats))
            for name, server in running.items():
                turns[name].append(uvloop.run(_through(server.port, chats)))

    rates = {name: [turn.tokens / turn.seconds for turn in own] for name, own in turns.items()}
    headings = "Tokens a second | Range | Of a fixed batch | With all clients there | First token, p50 and p99 | Start"
    print(f"\n| SmolLM2 in {dtype} | {headings} |\n{'|---' * 7}|")
    for name, own in rates.items():
        cells = [name, f"{median(own):.0f}", f"{min(own):.0f} to {max(own):.0f}"]
        cells.append(f"{median(own) / median(rates['A fixed batch']):.0%}")
        cells.append(f"{median(turn.steady for turn in turns[name]) / median(rates['A fixed batch']):.0%}")
        if name in running:
            usual, slow = 1000 * np.percentile([delay for turn in turns[name] for delay in turn.delays], (50, 99))
            cells += [f"{usual:.0f} and {slow:.0f} ms", f"{running[name].start_seconds:.0f} s"]
        else:
            cells += ["", ""]
        print(f"| {' | '.join(cells)} |")
