"""OpenAI's protocol: chats, whole or streamed."""

from typing import Any, Literal

from jaxformers.runners.generator import Generator
from jaxformers.runners.runner import token_limit
from jaxformers.serving.answers import ChatCompletion
from jaxformers.serving.bodies import Body, Listed, Several
from jaxformers.serving.catalog import tokenizer_of
from jaxformers.serving.choices import ChatChoice
from jaxformers.serving.generating import CHUNKS, Rivals, answer, head_of, length_of
from jaxformers.serving.openai import error_shape
from jaxformers.serving.refusals import Refusal
from jaxformers.serving.routes import Post, Work
from jaxformers.serving.sampling import ChoicesBody
from jaxformers.serving.structure import Effort, Function, Mode, named_choice, template_kwargs

# What huggingface_hub's client sends as the model of a chat when its caller has named none.
_UNNAMED = "dummy"
HINTS = frozenset(
    {"user", "metadata", "safety_identifier", "service_tier"}
    | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
)


class TextPart(Body):
    harmless = frozenset({"cache_control"})

    type: Literal["text"]
    text: str


class Called(Body):
    harmless = frozenset({"parsed_arguments", "description"})

    name: str
    arguments: str | dict[str, Any] = "{}"


class SentCall(Body):
    harmless = frozenset({"index", "cache_control"})

    id: str | None = None
    type: Literal["function"] | None = None
    function: Called

    def for_template(self) -> dict[str, Any]:
        function = {"name": self.function.name, "arguments": self.function.arguments}
        return ({"id": self.id} if self.id else {}) | {"type": "function", "function": function}


class Message(Body):
    """Clients send a reply back with whatever they have added to it."""

    harmless = frozenset({"cache_control", "parsed", "annotations", "provider_specific_fields"})
    neutral = {"refusal": ("",), "thinking_blocks": ([],), "images": ([],)}  # noqa: RUF012

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Listed[TextPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Listed[SentCall] | None = None
    tool_call_id: str | None = None

    def for_template(self) -> dict[str, Any]:
        text = "\n".join(part.text for part in self.content) if isinstance(self.content, list) else self.content
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": text or "" if self.role in ("assistant", "tool") else text,
            "name": self.name,
            "reasoning_content": self.reasoning_content or self.reasoning,
            "tool_calls": [call.for_template() for call in self.tool_calls or ()],
            "tool_call_id": self.tool_call_id,
        }


class Tool(Body):
    harmless = frozenset({"cache_control"})

    type: Literal["function"]
    function: Function


class Named(Body):
    name: str


class NamedTool(Body):
    type: Literal["function"] = "function"
    function: Named


class ChatBody(ChoicesBody):
    harmless = HINTS
    neutral = {  # noqa: RUF012
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "store": (False,),
    }

    messages: Several[Message]
    logprobs: bool | None = None
    top_logprobs: Rivals | None = None
    tools: Listed[Tool] | None = None
    tool_choice: Mode | NamedTool | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Effort | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def options(self) -> dict[str, Any]:
        choice = self.tool_choice
        return super().options() | {
            "tools": [tool.function.for_template() for tool in self.tools or ()],
            "tool_choice": named_choice(choice.function.name) if isinstance(choice, NamedTool) else choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "continue_final_message": self.continue_final_message,
            "chat_template_kwargs": template_kwargs(self.chat_template_kwargs, self.reasoning_effort),
        }


def chat(body: ChatBody, work: Work) -> Any:
    """OpenAI: the next message of a conversation."""
    generator = work.runner(Generator, None if body.model == _UNNAMED else body.model)
    work.settings.check_inputs(len(body.messages), "messages")
    work.settings.check_inputs(len(body.tools or ()), "tools")
    length = length_of(body, work, 1, token_limit(generator))
    if length == 0:
        raise Refusal(400, "`max_tokens` must be at least 1.", field="max_tokens")
    if body.top_logprobs and not body.logprobs:
        raise Refusal(400, "`top_logprobs` needs `logprobs` to be true.", field="top_logprobs")
    messages = [message.for_template() for message in body.messages]
    choices = [ChatChoice(index, tokenizer_of(generator)) for index in range(body.n or 1)]
    head = head_of("chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion", work)
    rivals = (body.top_logprobs or 0) if body.logprobs else None
    return answer(body, work, generator, [messages], choices, head, length, rivals)


ROUTES = [Post("/v1/chat/completions", ChatBody, chat, ChatCompletion, error_shape, events=CHUNKS)]
