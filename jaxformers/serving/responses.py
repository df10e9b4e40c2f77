"""OpenAI's protocol: responses. Nothing is stored, so each request brings its whole conversation."""

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from jaxformers.runners.generator import Generator, generate_for_protocol
from jaxformers.runners.runner import token_limit
from jaxformers.serving.answers import ModelResponse
from jaxformers.serving.bodies import Body, Count, Listed, Several, unsupported
from jaxformers.serving.catalog import tokenizer_of
from jaxformers.serving.chat import HINTS
from jaxformers.serving.generating import parts_of
from jaxformers.serving.openai import error_shape
from jaxformers.serving.response_output import Output
from jaxformers.serving.routes import Post, Work
from jaxformers.serving.sampling import SamplingBody
from jaxformers.serving.structure import Effort, Function, Mode, NamedSchema, PlainFormat, named_choice, template_kwargs

_EVENTS = "With `stream`, OpenAI's events from `response.created` to `response.completed` or `response.incomplete`."


class Part(Body):
    harmless = frozenset({"annotations", "logprobs", "parsed", "cache_control"})

    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class Item(Body):
    harmless = frozenset({"id", "status", "phase", "parsed_arguments", "encrypted_content"})


class MessageItem(Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Listed[Part]


class ReasoningItem(Item):
    type: Literal["reasoning"]
    content: Listed[Part] | None = None
    summary: Listed[Part] | None = None


class CallItem(Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class ResultItem(Item):
    type: Literal["function_call_output"]
    call_id: str
    name: str | None = None
    output: str | Listed[Part]


AnyItem = Annotated[
    Annotated[MessageItem, Tag("[message]")]
    | Annotated[ReasoningItem, Tag("[reasoning]")]
    | Annotated[CallItem, Tag("[function_call]")]
    | Annotated[ResultItem, Tag("[function_call_output]")],
    Discriminator(lambda item: f"[{item.get('type', 'message') if isinstance(item, dict) else 'message'}]"),
]


class FlatTool(Function):
    type: Literal["function"]


class FlatNamedTool(Body):
    type: Literal["function"]
    name: str


class FlatSchema(NamedSchema):
    type: Literal["json_schema"]


class Text(Body):
    neutral = {"verbosity": ("medium",)}  # noqa: RUF012

    format: Annotated[PlainFormat | FlatSchema, Field(discriminator="type")] | None = None


class Reasoning(Body):
    harmless = frozenset({"summary", "generate_summary"})  # The whole of it is given.

    effort: Effort | None = None


class ResponseBody(SamplingBody):
    harmless = HINTS | {"store"}
    neutral = {  # noqa: RUF012
        "include": ([], ["reasoning.encrypted_content"]),
        "background": (False,),
        "truncation": ("disabled",),
        "top_logprobs": (0,),
    }

    input: str | Several[AnyItem]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    text: Text | None = None
    tools: Listed[FlatTool] | None = None
    tool_choice: Mode | FlatNamedTool | None = None
    parallel_tool_calls: bool | None = None
    reasoning: Reasoning | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    previous_response_id: Annotated[str | None, Field(description="Refused, since nothing is stored.")] = None

    def options(self) -> dict[str, Any]:
        choice, form = self.tool_choice, self.text and self.text.format
        return super().options() | {
            "json_schema": form.json_schema if form else None,
            "tools": [tool.for_template() for tool in self.tools or ()],
            "tool_choice": named_choice(choice.name) if isinstance(choice, FlatNamedTool) else choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "continue_final_message": False,
            "chat_template_kwargs": template_kwargs(
                self.chat_template_kwargs, self.reasoning.effort if self.reasoning else None
            ),
        }


def responses(body: ResponseBody, work: Work) -> Any:
    """OpenAI: a model's response to a conversation."""
    if body.previous_response_id is not None:
        raise unsupported("previous_response_id", "Nothing is stored, so send the whole conversation as `input`.")
    generator = work.runner(Generator, body.model)
    items = [MessageItem(role="user", content=body.input)] if isinstance(body.input, str) else body.input
    work.settings.check_inputs(len(items), "input")
    work.settings.check_inputs(len(body.tools or ()), "tools")
    length = work.settings.length(body.max_output_tokens, token_limit(generator), 1, "max_output_tokens")
    instructions = [MessageItem(role="system", content=body.instructions)] if body.instructions else []
    output = Output(work, _repeated(body), streams=bool(body.stream))
    ((result,),) = generate_for_protocol(
        generator,
        [_messages([*instructions, *items])],
        body.options() | {"max_new_tokens": length},
        may_be_cut=body.max_output_tokens is None,
        on_piece=(lambda piece: output.add(piece.parts)) if body.stream else None,
    )
    work.tokens_written = len(result.token_ids)
    if not body.stream:
        output.add(parts_of(result))
    thought = tokenizer_of(generator).encode(result.reasoning or "", add_special_tokens=False)
    return output.finish(result.finish_reason == "length", min(len(thought), work.tokens_written))


def _repeated(body: ResponseBody) -> dict[str, Any]:
    """The settings that a response gives back."""
    defaults = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "text": {"format": {"type": "text"}}}
    names = {*defaults, "instructions", "max_output_tokens", "temperature", "top_p", "metadata"}
    return defaults | body.model_dump(include=names, by_alias=True, exclude_none=True)


def _messages(items: list[Any]) -> list[dict[str, Any]]:
    """A reply's reasoning, text and calls are items of their own, but one message to a template."""
    messages: list[dict[str, Any]] = []
    for item in items:
        if isinstance(item, ResultItem):
            messages.append({"role": "tool", "content": _text(item.output), "tool_call_id": item.call_id})
            continue
        role = item.role.replace("developer", "system") if isinstance(item, MessageItem) else "assistant"
        if role == "user" or not messages or messages[-1]["role"] != role:
            messages.append({"role": role, "content": "", "tool_calls": []})
        message = messages[-1]
        if isinstance(item, CallItem):
            function = {"name": item.name, "arguments": item.arguments}
            message["tool_calls"].append({"id": item.call_id, "type": "function", "function": function})
        elif isinstance(item, ReasoningItem):
            message["reasoning_content"] = _text(item.content or item.summary or []) or None
        else:
            message["content"] = "\n\n".join(filter(None, [message["content"], _text(item.content)]))
    return messages


def _text(content: str | list[Part]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


ROUTES = [Post("/v1/responses", ResponseBody, responses, ModelResponse, error_shape, events=_EVENTS)]
