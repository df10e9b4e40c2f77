"""The errors that users can mend, and the checks that most of them share."""

import difflib
import importlib
import inspect
import math
import numbers
import warnings
from collections.abc import Collection, Iterable
from typing import Any


class InputError(ValueError):
    """An argument, text or data file cannot be used."""


class TextTooLong(InputError):
    """A text has more tokens than the limit, and may not be cut. Each protocol has its own answer to that."""


class CheckpointError(ValueError):
    """A model's files cannot be found or used."""


class TextsCut(UserWarning):
    """Some texts were too long. It keeps the numbers, so that the warnings of several calls can be added up."""

    def __init__(self, count: int, limit: int) -> None:
        super().__init__(count, limit)
        self.count, self.limit = count, limit

    def __str__(self) -> str:
        texts = "1 text was" if self.count == 1 else f"{self.count} texts were"
        return f"{texts} cut to the model's limit of {self.limit} tokens."


def warn_caller(message: str | Warning) -> None:
    """Python shows a warning once for each line, so the line must be the user's and not ours."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("jaxformers."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def import_extra(module: str, purpose: str, extra: str = "torch") -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(
            f"{purpose} needs {module}, which is not installed. "
            f'Add its extra: in the jaxformers checkout, run `pip install ".[{extra}]"`.'
        ) from None


def suggest(name: object, known: Iterable[str]) -> str:
    """A sentence that offers the near matches of a misspelt name, or nothing."""
    near = difflib.get_close_matches(str(name), list(known))
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""


def check_choice(name: str, value: object, choices: Collection[Any]) -> None:
    if value not in list(choices):
        raise InputError(f"{name}={value!r} is not supported. Choose from {', '.join(map(repr, choices))}.")


def check_integer(name: str, value: Any, least: int, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise InputError(f"{name}={value!r} is out of range. Give a whole number {bounds}.")
    return int(value)


def check_number(name: str, value: Any, above: float = -math.inf, most: float = math.inf) -> float:
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (real and math.isfinite(value) and above < value <= most):
        bounds = [f" above {above}"] * (above > -math.inf) + [f" up to {most}"] * (most < math.inf)
        raise InputError(f"{name}={value!r} is out of range. Give a finite number{' and'.join(bounds)}.")
    return float(value)
