"""Mixed, malformed, oversized and abandoned requests, at twice the rate that the server can answer. Linux only.

Exits with 1 on a 5xx, a wrong answer, a request that stays behind, or more memory than the idle server's and the
cache's budget account for.
"""

import argparse
import asyncio
import multiprocessing
import os
import random
import re
import sys
import time
import urllib.request
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

import uvloop

from benchmarks.serving import servers
from benchmarks.serving.cases import MODELS, Case, bad_cases, good_cases
from benchmarks.serving.client import connected

PARTS = 10
_CAPACITY_CLIENTS, _CAPACITY_SECONDS = 32, 40
_STUCK_SECONDS = 900
_CACHE_MB, _SPARE_MB = 500, 200


class Load:
    def __init__(self, server: servers.Server, cases: list[Case]) -> None:
        self._server, self._cases, self._rng = server, cases, random.Random(0)
        self._sending: set[asyncio.Task] = set()
        self.outcomes: Counter[tuple[str, str]] = Counter()

    async def send(self, case: Case) -> None:
        patience = self._rng.uniform(0, 0.5) if case.kind == "abandoned" else _STUCK_SECONDS
        try:
            async with connected(self._server.port) as connection, asyncio.timeout(patience):
                reply = await connection.send(case.message)
            outcome = "right" if case.is_right(reply) else "429" if reply.status == 429 else f"WRONG ({reply.status})"
        except Exception as error:
            outcome = "right" if case.kind == "abandoned" and isinstance(error, TimeoutError) else f"WRONG ({error!r})"
        self.outcomes[case.kind, outcome] += 1

    async def capacity(self) -> float:
        """The requests a second that it answers for clients who each wait for their last."""
        before, start = self.outcomes.total(), time.perf_counter()

        async def client() -> None:
            while time.perf_counter() < start + _CAPACITY_SECONDS:
                await self.send(self._rng.choice(self._cases))

        await asyncio.gather(*(client() for _ in range(_CAPACITY_CLIENTS)))
        return (self.outcomes.total() - before) / (time.perf_counter() - start)

    async def flood(self, rate: float, seconds: float) -> list[float]:
        """Send at random moments, whatever comes back. Returns samples of the server's resident MB."""
        due, end, samples = time.perf_counter(), time.perf_counter() + seconds, []
        while due < end:
            await asyncio.sleep(due - time.perf_counter())
            self._sending.add(task := asyncio.create_task(self.send(self._rng.choice(self._cases))))
            task.add_done_callback(self._sending.discard)
            samples.append(self.resident_mb())
            due += self._rng.expovariate(rate)
        return samples

    def resident_mb(self) -> float:
        pages = int(Path(f"/proc/{self._server.process.pid}/statm").read_text().split()[1])
        return pages * os.sysconf("SC_PAGE_SIZE") / 1e6

    async def drain(self) -> None:
        await asyncio.gather(*self._sending)
        await asyncio.sleep(5)


async def soak(server: servers.Server, cases: list[Case], minutes: float) -> list[str]:
    load = Load(server, cases)
    idle = peak = load.resident_mb()
    for case in cases:
        await load.send(case)
    capacity = await load.capacity()
    print(f"It answers {capacity:.1f} requests a second, and is sent twice that.\n")
    print("| Tenth | Requests | Resident MB, median | Peak |\n|---|---|---|---|")
    for part in range(1, PARTS + 1):
        samples = await load.flood(2 * capacity, minutes * 60 / PARTS)
        peak = max(peak, *samples)
        print(f"| {part} | {len(samples)} | {median(samples):.0f} | {max(samples):.0f} |", flush=True)
    await load.drain()

    print(*(f"{kind}, {outcome}: {count}" for (kind, outcome), count in sorted(load.outcomes.items())), sep="\n")
    failures = [f"{kind}: {outcome}" for kind, outcome in load.outcomes if outcome.startswith("WRONG")]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    metrics = direct.open(f"http://127.0.0.1:{server.port}/metrics").read().decode()
    failures += re.findall(r'^.*status="5\d\d".*$|^\w*running\w* [1-9].*$', metrics, re.M)
    print(f"Resident memory was {idle:.0f} MB when idle and {peak:.0f} at its peak, with a cache of up to {_CACHE_MB}.")
    return failures + ["too much memory"] * (peak > idle + _CACHE_MB + _SPARE_MB)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=20, help="running time after the start (default: 20)")
    minutes = parser.parse_args().minutes
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:  # PyTorch's memory goes with it.
        cases = apart.submit(good_cases).result() + bad_cases()
    with servers.ours(MODELS, "float32", "--cache-mb", _CACHE_MB) as server:
        failures = uvloop.run(soak(server, cases, minutes))
    print("\n".join(f"FAILED: {failure}" for failure in failures) or "No 5xx, no wrong answer and no excess of memory.")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
