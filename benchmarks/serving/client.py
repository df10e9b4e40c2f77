"""As little of an HTTP client as will do, since it takes its time from the same cores as the server."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

import httptools


@dataclass
class Reply:
    """The parser fills it in."""

    status: int = 0
    parts: list[tuple[float, bytes]] = field(default_factory=list)
    """Each with the time at which it came."""
    is_whole: bool = False

    def on_body(self, part: bytes) -> None:
        self.parts.append((time.perf_counter(), part))

    def on_message_complete(self) -> None:
        self.is_whole = True

    def json(self) -> Any:
        return json.loads(b"".join(part for _, part in self.parts))

    def events(self) -> list[tuple[float, Any]]:
        found, rest = [], b""
        for arrival, part in self.parts:
            *whole, rest = (rest + part).split(b"\n\n")
            found += [(arrival, json.loads(event[6:])) for event in whole if event.startswith(b"data: {")]
        return found

    def chat_pieces(self) -> list[tuple[float, str]]:
        deltas = ((arrival, choice["delta"]) for arrival, event in self.events() for choice in event["choices"])
        return [(arrival, delta["content"]) for arrival, delta in deltas if delta.get("content")]


def request(path: str, body: Any) -> bytes:
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = (
        f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(content)}"
    )
    return head.encode() + b"\r\n\r\n" + content


class Connection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    async def send(self, message: bytes) -> Reply:
        reply = Reply()
        parser = httptools.HttpResponseParser(reply)
        self._writer.write(message)
        while not reply.is_whole:
            if not (data := await self._reader.read(2**16)):
                raise ConnectionError("The server closed the connection.")
            parser.feed_data(data)
        reply.status = parser.get_status_code()
        return reply


@contextlib.asynccontextmanager
async def connected(port: int) -> AsyncIterator[Connection]:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        yield Connection(reader, writer)
    finally:
        writer.transport.abort()
