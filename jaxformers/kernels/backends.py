"""Choosing among an operation's back ends."""

from collections.abc import Callable
from typing import Any, Literal, get_args

import jax
from jaxtyping import Array

from jaxformers.files.errors import InputError, check_choice
from jaxformers.kernels.cpu.library import why_unavailable

Implementation = Literal["xla", "native", "pallas"]


def check_implementation(implementation: str | None, operation: str, offered: tuple[str, ...]) -> None:
    """Raise unless `implementation` is None or one that `operation` has and that can run."""
    check_choice("implementation", implementation, (None, *get_args(Implementation)))
    if implementation not in (None, *offered):
        choices = " or ".join(map(repr, offered))
        raise InputError(f"{operation} has no {implementation!r} kernel. Use None, or {choices}.")
    if implementation == "native" and (reason := why_unavailable()):
        raise InputError(f"The native kernels cannot run: {reason}. Or use implementation=None.")


def check_model_implementation(implementation: str | None) -> None:
    check_implementation(implementation, "A model", ("xla", "native"))


def dispatch(
    implementation: Implementation | None,
    reference: Callable[..., Array],
    native: Callable[..., Array],
    *operands: Any,
    native_pays: bool = True,
) -> Array:
    """Run `native` where it is asked for, or is the default and faster. Derivatives come from `reference`."""
    check_implementation(implementation, "This operation", ("xla", "native"))
    if implementation == "xla" or (implementation is None and (why_unavailable() or not native_pays)):
        return reference(*operands)

    @jax.custom_jvp
    def run(*operands: Any) -> Array:
        if implementation == "native":
            return native(*operands)
        # The choice is made when lowering, so one traced function serves every platform.
        return jax.lax.platform_dependent(*operands, cpu=native, default=reference)

    run.defjvp(lambda primals, tangents: jax.jvp(reference, primals, tangents))
    return run(*operands)
