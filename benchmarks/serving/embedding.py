"""Many clients with one sentence each, against one batched call and against sentence-transformers."""

import asyncio
import base64
import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import numpy as np
import uvloop

import jaxformers as jf
from benchmarks.corpus import Corpus
from benchmarks.engines import THREADS
from benchmarks.serving import servers
from benchmarks.serving.client import connected, request

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
CLIENTS, SENTENCES, LONE_SENTENCES = 32, 1000, 300


def _message(text: str) -> bytes:
    return request("/v1/embeddings", {"input": text, "encoding_format": "base64"})


async def _through(port: int, texts: list[str]) -> list[bytes]:
    waiting, replies = iter(enumerate(texts)), [b""] * len(texts)

    async def client() -> None:
        async with connected(port) as connection:
            for index, text in waiting:
                replies[index] = (await connection.send(_message(text))).json()["data"][0]["embedding"]

    await asyncio.gather(*(client() for _ in range(CLIENTS)))
    return replies


async def _added_ms(port: int, embedder: jf.Embedder, texts: list[str]) -> float:
    """The median difference, with each text sent alone and then embedded here."""
    added = []
    async with connected(port) as connection:
        for text in texts:
            start = time.perf_counter()
            await connection.send(_message(text))
            middle = time.perf_counter()
            embedder.embed(text)
            added.append((middle - start) - (time.perf_counter() - middle))
    return 1000 * median(added)


def measure(corpus: Corpus, dtype: str, rounds: int, *, with_peers: bool) -> None:
    texts, embedder = corpus.sentences(SENTENCES), jf.Embedder(MODEL, dtype=dtype)
    embedder.warm_up()
    expected = embedder.embed(texts)
    with contextlib.ExitStack() as stack:
        threads = stack.enter_context(ThreadPoolExecutor(8))
        port = stack.enter_context(servers.ours([MODEL], dtype)).port
        ports = {f"{CLIENTS} clients": port}
        for workers in (1, THREADS) if with_peers else ():
            peer = stack.enter_context(servers.sentence_transformers(MODEL, workers))
            ports[f"{CLIENTS} clients, sentence-transformers with {workers} at once"] = peer.port
        ways = {
            "One batched call": lambda: embedder.embed(texts),
            "8 threads": lambda: list(threads.map(embedder.embed, texts)),
            **{name: lambda port=port: uvloop.run(_through(port, texts)) for name, port in ports.items()},
        }
        rates: dict[str, list[float]] = {name: [] for name in ways}
        for _ in range(rounds):
            for name, way in ways.items():
                start = time.perf_counter()
                found = way()
                rates[name].append(len(texts) / (time.perf_counter() - start))
                vectors = [np.frombuffer(base64.b64decode(v), "<f4") if isinstance(v, str) else v for v in found]
                if (cosine := (np.array(vectors) * expected).sum(-1).min()) < 0.99:
                    raise RuntimeError(f"{name} gives other vectors: a cosine of {cosine}")
        added = uvloop.run(_added_ms(port, embedder, texts[:LONE_SENTENCES]))

    print(f"\n| MiniLM in {dtype} | Texts a second | Range | Of one batched call |\n|---|---|---|---|")
    for name, own in rates.items():
        share = median(own) / median(rates["One batched call"])
        print(f"| {name} | {median(own):.0f} | {min(own):.0f} to {max(own):.0f} | {share:.0%} |")
    print(f"\nHTTP adds {added:.2f} ms to a lone request.")
