"""The items of an OpenAI response as they grow, and the events that tell a stream of them."""

import itertools
import secrets
import time
from typing import Any

from jaxformers.replies.parser import Parts
from jaxformers.serving.routes import Work
from jaxformers.serving.structure import arguments_of, new_call_id
from jaxformers.text.messages import ToolCall

_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc"}


class Output:
    def __init__(self, work: Work, settings: dict[str, Any], streams: bool) -> None:
        self._work, self._streams, self._numbers = work, streams, itertools.count()
        self._response = settings | {"id": f"resp_{secrets.token_hex(12)}", "object": "response", "store": False}
        self._response |= {"created_at": int(time.time()), "model": work.model_name, "status": "in_progress"}
        self._response |= {"output": [], "error": None, "incomplete_details": None, "usage": None}
        self._items: list[dict[str, Any]] = []

    def add(self, parts: Parts) -> None:
        if parts.reasoning:
            self._write("reasoning", parts.reasoning)
        if parts.text:
            self._write("message", parts.text)
        for call in parts.tool_calls:
            self._call(call)

    def finish(self, is_cut: bool, reasoning_tokens: int) -> dict[str, Any]:
        status = "incomplete" if is_cut else "completed"
        read, written = self._work.tokens_read, self._work.tokens_written
        if not self._items:
            self._write("message", "")
        self._close(status)
        response = self._response | {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": self._items,
            "usage": {
                "input_tokens": read,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},  # Clients need these keys.
                "output_tokens": written,
                "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
                "total_tokens": read + written,
            },
        }
        self._tell(status, response=response)
        return response

    def _write(self, kind: str, text: str) -> None:
        if not self._items or self._items[-1]["type"] != kind:
            if kind == "message":
                item = self._open(kind, content=[], role="assistant")
                item["content"].append({"type": "output_text", "annotations": [], "text": ""})
            else:
                item = self._open(kind, content=[], summary=[])
                item["content"].append({"type": "reasoning_text", "text": ""})
            self._tell_of_item("content_part.added", content_index=0, part=item["content"][0])
        (part,) = self._items[-1]["content"]
        part["text"] += text
        self._tell_of_item(f"{part['type']}.delta", content_index=0, delta=text, logprobs=[])

    def _call(self, call: ToolCall) -> None:
        item = self._open("function_call", call_id=new_call_id(), name=call.name, arguments="")
        item["arguments"] = arguments_of(call)
        self._tell_of_item("function_call_arguments.delta", delta=item["arguments"])
        self._tell_of_item("function_call_arguments.done", name=call.name, arguments=item["arguments"])
        self._close("completed")

    def _open(self, kind: str, **fields: Any) -> dict[str, Any]:
        if not self._items:  # No sooner, so that a request that is refused still gets its status.
            self._tell("created", response=self._response)
            self._tell("in_progress", response=self._response)
        self._close("completed")
        item = {"id": f"{_PREFIXES[kind]}_{secrets.token_hex(12)}", "type": kind, "status": "in_progress", **fields}
        self._items.append(item)
        self._tell("output_item.added", output_index=len(self._items) - 1, item=item)
        return item

    def _close(self, status: str) -> None:
        if not self._items or (item := self._items[-1])["status"] != "in_progress":
            return
        for part in item.get("content", ()):
            self._tell_of_item(f"{part['type']}.done", content_index=0, text=part["text"], logprobs=[])
            self._tell_of_item("content_part.done", content_index=0, part=part)
        item["status"] = status
        self._tell("output_item.done", output_index=len(self._items) - 1, item=item)

    def _tell_of_item(self, kind: str, **fields: Any) -> None:
        self._tell(kind, item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **fields)

    def _tell(self, kind: str, **fields: Any) -> None:
        if self._streams:
            self._work.emit({"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields})
