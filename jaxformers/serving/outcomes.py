"""What a request's work comes to: its JSON, or a refusal in its protocol's shape."""

import logging
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

from pydantic_core import to_json

from jaxformers.batching.sharing import Cancelled
from jaxformers.errors import CheckpointError, InputError, TextTooLong
from jaxformers.serving.refusals import Refusal
from jaxformers.serving.routes import Embedding, ErrorShape, PlainText, Post

CLIENT_LEFT = 499
"""The status that the metrics give a request whose client has gone, as nginx's logs do."""

_log = logging.getLogger("jaxformers.serving")


class Outcome(NamedTuple):
    """The last thing that a request's thread reports."""

    status: int
    content: bytes
    media_type: str = "application/json"


def as_json(value: Any) -> bytes:
    return to_json(value, inf_nan_mode="null")


def refused(refusal: Refusal, error_shape: ErrorShape) -> Outcome:
    return Outcome(refusal.status, as_json(error_shape(refusal)))


def outcome_of(route: Post, answer: Callable[[], Any]) -> Outcome:
    """All that takes time, up to serialising, happens here, off the event loop."""
    try:
        value = answer()
        if isinstance(value, PlainText):
            return Outcome(200, value.encode(), "text/plain")
        return Outcome(200, as_json(value.alone() if isinstance(value, Embedding) else value))
    except Cancelled:
        return Outcome(CLIENT_LEFT, b"")
    except Refusal as refusal:
        return refused(refusal, route.error_shape)
    except TextTooLong as error:
        return refused(Refusal(route.too_long, str(error), code="context_length_exceeded"), route.error_shape)
    except (InputError, CheckpointError) as error:
        return refused(Refusal(400, str(error)), route.error_shape)
    except BaseException as error:  # A Rust library's panic is no `Exception`, and the event loop must hear of it.
        # Its message may quote a user's text, so the log gets only its type and place.
        place = "".join(traceback.format_tb(error.__traceback__))
        _log.error("%s failed with %s, at\n%s", route.path, type(error).__name__, place)
        return refused(Refusal(500, "The server failed. Its log says where."), route.error_shape)
