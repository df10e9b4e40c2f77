"""The form of each route's answer, for the OpenAPI schema. A test holds real answers to them."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict  # pydantic does not take Python 3.11's.


class OpenAIFault(TypedDict):
    message: str
    type: str
    param: str | None
    code: str | None


class OpenAIError(TypedDict):
    error: OpenAIFault


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: NotRequired[int]
    total_tokens: int


class Vector(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class Embeddings(TypedDict):
    object: Literal["list"]
    data: list[Vector]
    model: str
    usage: Usage


class Model(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str


class Models(TypedDict):
    object: Literal["list"]
    data: list[Model]


class TextLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class TextChoice(TypedDict):
    index: int
    text: str
    logprobs: TextLogprobs | None
    finish_reason: Literal["stop", "length"]


class _Generated(TypedDict):
    id: str
    created: int
    model: str
    usage: Usage


class Completion(_Generated):
    object: Literal["text_completion"]
    choices: list[TextChoice]


class CalledFunction(TypedDict):
    name: str
    arguments: str


class ChatToolCall(TypedDict):
    id: str
    type: Literal["function"]
    function: CalledFunction


class Reply(TypedDict):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[ChatToolCall]]


class ChatLogprob(TypedDict):
    token: str
    logprob: float
    bytes: list[int]
    top_logprobs: NotRequired[list["ChatLogprob"]]


class ChatChoice(TypedDict):
    index: int
    message: Reply
    logprobs: dict[Literal["content"], list[ChatLogprob]] | None
    finish_reason: Literal["stop", "length", "tool_calls"]


class ChatCompletion(_Generated):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class OutputText(TypedDict):
    type: Literal["output_text", "reasoning_text"]
    text: str


class OutputItem(TypedDict):
    id: str
    type: Literal["message", "reasoning", "function_call"]
    status: Literal["completed", "incomplete"]
    content: NotRequired[list[OutputText]]
    call_id: NotRequired[str]
    name: NotRequired[str]
    arguments: NotRequired[str]


class ResponseUsage(TypedDict):
    input_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens: int
    output_tokens_details: dict[str, int]
    total_tokens: int


class ModelResponse(TypedDict):
    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["completed", "incomplete"]
    incomplete_details: dict[Literal["reason"], str] | None
    output: list[OutputItem]
    usage: ResponseUsage


class TeiError(TypedDict):
    error: str
    error_type: str


class SparseValue(TypedDict):
    index: int
    value: float


class Rank(TypedDict):
    index: int
    score: float
    text: NotRequired[str]


class Prediction(TypedDict):
    label: str
    score: float


class Token(TypedDict):
    id: int
    text: str
    special: bool
    start: int | None
    stop: int | None


class Info(TypedDict):
    model_id: str
    model_dtype: str
    model_type: dict[str, dict[str, Any]]
    max_concurrent_requests: int
    max_input_length: int
    max_batch_tokens: int
    max_client_batch_size: int
    auto_truncate: bool
    version: str


class CohereError(TypedDict):
    message: str
    detail: str


class RankedDocument(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[dict[str, Any]]


class Reranking(TypedDict):
    id: str
    model: str
    results: list[RankedDocument]
    meta: dict[str, Any]
    usage: dict[Literal["total_tokens"], int]


class TimedWord(TypedDict):
    word: str
    start: float
    end: float


class TimedSegment(TypedDict):
    id: int
    seek: int
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


class Transcription(TypedDict):
    text: str
    task: NotRequired[str]
    language: NotRequired[str]
    duration: NotRequired[float]
    segments: NotRequired[list[TimedSegment]]
    words: NotRequired[list[TimedWord]]
