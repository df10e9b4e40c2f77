"""What a pickle says, as plain data. Nothing that it names is imported or called."""

import pickletools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_NUMBERS_AND_TEXTS = ("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE")
_MADE: dict[str, Callable[[], Any]] = {
    "NONE": lambda: None,
    "NEWTRUE": lambda: True,
    "NEWFALSE": lambda: False,
    "EMPTY_LIST": list,
    "EMPTY_DICT": dict,
}
_COUNTS = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2}


@dataclass(eq=False, repr=False)
class Call:
    """Stands where unpickling would call a function or make an object."""

    name: str
    arguments: tuple[Any, ...]
    state: Any = None


def describe_pickle(data: bytes, check_name: Callable[[str], None]) -> Any:
    """Reads the part of protocol 2 that PyTorch writes. A stored object's key is given as the tuple that it is.

    `check_name` sees each function or class that is named. Any other instruction raises NotImplementedError,
    and a malformed pickle another built-in error.
    """
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}

    def take(code: str) -> list[Any]:
        start = len(stack) - _COUNTS[code] if code in _COUNTS else marks.pop()
        taken = stack[start:]
        del stack[start:]
        return taken

    for opcode, argument, _ in pickletools.genops(data):
        code = opcode.name
        if code in _NUMBERS_AND_TEXTS:
            stack.append(argument)
        elif code in _MADE:
            stack.append(_MADE[code]())
        elif code == "MARK":
            marks.append(len(stack))
        elif code in ("BINPUT", "LONG_BINPUT"):
            memo[argument] = stack[-1]
        elif code in ("BINGET", "LONG_BINGET"):
            stack.append(memo[argument])
        elif "TUPLE" in code:
            stack.append(tuple(take(code)))
        elif code in ("APPEND", "APPENDS"):
            items = take(code)
            stack[-1].extend(items)
        elif code in ("SETITEM", "SETITEMS"):
            items = take(code)
            # Hashing a deeply nested key would overflow the interpreter's stack.
            keys = [key if isinstance(key, str | int) else id(key) for key in items[::2]]
            stack[-1].update(zip(keys, items[1::2], strict=True))
        elif code == "GLOBAL":
            check_name(name := str(argument).replace(" ", "."))
            stack.append(name)
        elif code in ("REDUCE", "NEWOBJ"):
            arguments, name = stack.pop(), stack.pop()
            if not isinstance(name, str) or not isinstance(arguments, tuple):
                raise TypeError("a call without a name")
            stack.append({} if name == "collections.OrderedDict" else Call(name, arguments))
        elif code == "BUILD":
            state = stack.pop()
            if isinstance(stack[-1], Call):
                stack[-1].state = state
        elif code not in ("PROTO", "BINPERSID", "STOP"):
            raise NotImplementedError(code)
    return stack.pop()
