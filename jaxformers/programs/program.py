"""`jax.jit` for the package's own functions, which a later process neither traces nor compiles again."""

import dataclasses
import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import get_opaque_trace_state

from jaxformers.kernels.backends import only_for_cpu
from jaxformers.kernels.cpu.library import why_unavailable
from jaxformers.programs import store
from jaxformers.programs.heap import trim_heap
from jaxformers.programs.signatures import FlatModel, Signature, are_on_first_device, signature_of
from jaxformers.progress import waiting

with jax.core.eval_context():
    _NO_TRACE = get_opaque_trace_state()


def is_eager() -> bool:
    """Whether no `jit`, `grad` or `vmap` is tracing the caller."""
    return get_opaque_trace_state() == _NO_TRACE


@jax.tree_util.register_static
@dataclasses.dataclass(eq=False)
class _Slot:
    compiled: Any = None
    lock: Any = dataclasses.field(default_factory=threading.Lock)


# Only ever traced. So JAX's own cache holds the slots: it knows which settings matter, and `clear_caches` empties it.
_new_slot = jax.jit(lambda *key: _Slot(), static_argnums=(0, 1, 2))


class Program:
    """Keyword-only arguments are static. Under a trace, or off JAX's first device, this is plain `jax.jit`."""

    def __init__(self, function: Callable[..., Any], donates: str | None = None) -> None:
        parameters = inspect.signature(function).parameters.values()
        self._static = [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
        self._name = f"{function.__module__}.{function.__qualname__}"
        functools.update_wrapper(self, function)
        self.jitted = jax.jit(function, static_argnames=self._static, donate_argnames=donates)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        compiled = self._find(arguments, named)
        if compiled is None:
            return self.jitted(*arguments, **named)
        return compiled(*arguments, **self._dynamic(named))

    def compile(self, *arguments: Any, **named: Any) -> None:
        """Get ready for such a call, and run nothing. A `jax.ShapeDtypeStruct` may stand for an array."""
        if self._find(arguments, named) is None:
            self.jitted.lower(*arguments, **named).compile()

    def _dynamic(self, named: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in named.items() if name not in self._static}

    def _find(self, arguments: tuple, named: dict[str, Any]) -> Any:
        if not _runs_plainly():
            return None
        given = (arguments, self._dynamic(named))
        signature = _signature_on_first_device(*given)
        if signature is None:
            return None
        static = {name: named[name] for name in self._static if name in named}
        slot = _new_slot.eval_shape(self, signature, tuple(static.items()))
        with slot.lock:
            if slot.compiled is None:
                with waiting("Compiling"):
                    slot.compiled = self._load_or_compile(given, signature, static)
                trim_heap()
        return slot.compiled

    def _load_or_compile(self, given: tuple, signature: Signature, static: dict[str, Any]) -> Any:
        why_unavailable()  # Registers the native kernels, without which a program that calls them cannot load.
        file = store.file_for(self._name, signature, static)
        if file is not None and (compiled := store.load(file, jax.tree.structure(given))) is not None:
            return compiled
        arguments, dynamic = jax.tree.map(_without_place, given)
        with only_for_cpu(jax.default_backend() == "cpu"):
            lowered = self.jitted.lower(*arguments, **dynamic, **static)
        trim_heap()
        compiled = lowered.compile()
        if file is not None:
            trim_heap()
            store.save(file, compiled)
        return compiled


def donating(name: str) -> Callable[[Callable[..., Any]], Program]:
    """A `Program` that may write into the argument of this name."""
    return functools.partial(Program, donates=name)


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
