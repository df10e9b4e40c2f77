"""`jax.jit` for the package's own functions, which a later process neither traces nor compiles again."""

import dataclasses
import functools
import inspect
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.extend.core import get_opaque_trace_state

from jaxformers.errors import InputError
from jaxformers.kernels.backends import only_for_cpu
from jaxformers.programs import store
from jaxformers.programs.heap import trim_heap
from jaxformers.programs.signatures import FlatModel, Signature, are_on_first_device, signature_of
from jaxformers.progress import progress, waiting
from jaxformers.threads import thread_count

with jax.core.eval_context():
    _NO_TRACE = get_opaque_trace_state()

_DELETED = (
    "These weights are gone: a training step reuses the memory of those that it is given. Go on with the model that "
    "the step returned, as in `generator.model = model`, or make a new runner of it."
)

Preparation = Callable[[], Callable[[], object]]
"""A `Program.prepare` that has its arguments."""


def is_eager() -> bool:
    """Whether no `jit`, `grad` or `vmap` is tracing the caller."""
    return get_opaque_trace_state() == _NO_TRACE


@jax.tree_util.register_static
@dataclasses.dataclass(eq=False)
class _Slot:
    compiled: Any = None
    lock: Any = dataclasses.field(default_factory=threading.Lock)


class _Call(NamedTuple):
    given: tuple[tuple, dict[str, Any]]
    """The arguments that are not static: by position, and by name."""
    signature: Signature
    static: tuple[tuple[str, Any], ...]


class Program:
    """Keyword-only arguments are static. Under a trace, or off JAX's first device, this is plain `jax.jit`."""

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        """`options` are for `jax.jit`."""
        parameters = inspect.signature(function).parameters.values()
        self._static = [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
        self._identity = (function.__module__, function.__qualname__, options)
        self._jit = functools.partial(jax.jit, static_argnames=self._static, **options)
        self._function, self.jitted = function, self._jit(function)
        # Only ever traced. So JAX's own cache holds the slots: it knows which settings matter, and users can clear it.
        self._new_slot = jax.jit(lambda signature, static: _Slot(), static_argnums=(0, 1))
        functools.update_wrapper(self, function)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        try:
            return self._call(arguments, named)
        except (RuntimeError, ValueError):
            if any(one.is_deleted for one in arguments if isinstance(one, FlatModel)):
                raise InputError(_DELETED) from None
            raise

    def _call(self, arguments: tuple, named: dict[str, Any]) -> Any:
        call = self._describe(arguments, named)
        if call is None:
            return self.jitted(*arguments, **named)
        slot = self._slot(call)
        with slot.lock:
            if slot.compiled is None:
                with waiting("Compiling"):
                    slot.compiled = self._begin(call)()
                trim_heap()
        return slot.compiled(*arguments, **call.given[1])

    def prepare(self, *arguments: Any, **named: Any) -> Callable[[], object]:
        """Trace such a call now, under the caller's settings. Any thread may then compile it, with what is returned.

        A `jax.ShapeDtypeStruct` may stand for an array.
        """
        call = self._describe(arguments, named)
        if call is None:
            return self.jitted.lower(*arguments, **named).compile
        slot = self._slot(call)
        finish = self._begin(call) if slot.compiled is None else lambda: slot.compiled
        return lambda: setattr(slot, "compiled", finish())

    def _describe(self, arguments: tuple, named: dict[str, Any]) -> _Call | None:
        if not _runs_plainly():
            return None
        dynamic = {name: value for name, value in named.items() if name not in self._static}
        signature = _signature_on_first_device(arguments, dynamic)
        static = tuple((name, named[name]) for name in self._static if name in named)
        return None if signature is None else _Call((arguments, dynamic), signature, static)

    def _slot(self, call: _Call) -> _Slot:
        return self._new_slot.eval_shape(call.signature, call.static)

    def _begin(self, call: _Call) -> Callable[[], Any]:
        """Load or lower. What is returned gives the compiled program."""
        file = store.file_for(self._identity, call.signature, call.static)
        loaded = store.load(file, call.given)
        return (lambda: loaded) if loaded else functools.partial(_compile, self._lower(call), file)

    def _lower(self, call: _Call) -> Any:
        arguments, dynamic = jax.tree.map(_without_place, call.given)
        # JAX keeps a trace for as long as its function lives, which for a deep model is megabytes.
        passing = functools.wraps(self._function)(lambda *arguments, **named: self._function(*arguments, **named))
        with only_for_cpu(jax.default_backend() == "cpu"):
            return self._jit(passing).lower(*arguments, **dynamic, **dict(call.static))


class OpenProgram(Program):
    """For a function that runs a user's code, such as an optimizer. Each process traces it, and goes by its text."""

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        super().__init__(function, keep_unused=True, **options)  # Or the text would not say which arguments it reads.

    def _begin(self, call: _Call) -> Callable[[], Any]:
        lowered = self._lower(call)
        text = lowered.as_text()
        file = None if "callback" in text else store.file_for(self._identity, text)
        loaded = store.load(file, call.given, jax.tree.structure(lowered.out_info))
        return (lambda: loaded) if loaded else functools.partial(_compile, lowered, file)


def donating(name: str) -> Callable[[Callable[..., Any]], Program]:
    """A `Program` that may write into the argument of this name."""
    return functools.partial(Program, donate_argnames=name)


def compile_all(preparations: Sequence[Preparation]) -> None:
    """XLA compiles on other threads while this one traces."""
    threads = ThreadPoolExecutor(min(thread_count(), 4))
    with progress(len(preparations), "program", "Compiling") as advance, threads:
        compiling = []
        for prepare in preparations:
            compiling.append(threads.submit(prepare()))
            compiling[-1].add_done_callback(lambda _: advance(1))
        for one in compiling:
            one.result()
    trim_heap()


def _compile(lowered: Any, file: Path | None) -> Any:
    trim_heap()
    compiled = lowered.compile()
    if file is not None:
        trim_heap()
        store.save(file, compiled)
    return compiled


def _runs_plainly() -> bool:
    """Whether a call goes straight to the first device, with none of JAX's aids to debugging."""
    config: Any = jax.config
    is_special = config.jax_disable_jit or config.jax_debug_nans or config.jax_debug_infs or config.jax_default_device
    return is_eager() and not is_special and jax.sharding.get_abstract_mesh().empty


def _signature_on_first_device(arguments: tuple, dynamic: dict[str, Any]) -> Signature | None:
    """Programs for several devices are left to `jit`: read back from a file, a CPU's may hang in a collective."""
    if not all(one.is_on_first_device for one in arguments if isinstance(one, FlatModel)):
        return None
    brief = [one.signature if isinstance(one, FlatModel) else one for one in arguments]
    leaves, structure = jax.tree.flatten((brief, dynamic))
    return signature_of(structure, leaves) if are_on_first_device(leaves) else None


def _without_place(leaf: Any) -> jax.ShapeDtypeStruct:
    """So one program serves arrays that are committed to the device, and those that are not."""
    kind = jax.typeof(leaf)
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype, weak_type=kind.weak_type)
