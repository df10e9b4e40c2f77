"""Choosing among an operation's back ends."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar, get_args

import jax

from jaxformers.errors import InputError, check_choice
from jaxformers.kernels.cpu.library import why_unavailable
from jaxformers.kernels.gpu import cards
from jaxformers.kernels.gpu.winners import winners

T = TypeVar("T")
Implementation = Literal["xla", "native", "pallas"]

only_for_cpu = jax.make_user_context(False)
"""Set around a trace that will be lowered for a CPU alone. The other back ends, which take longest, go untraced."""


def check_implementation(implementation: str | None, operation: str, offered: tuple[str, ...]) -> None:
    """Raise unless `implementation` is None or one that `operation` has and that can run."""
    check_choice("implementation", implementation, (None, *get_args(Implementation)))
    if implementation not in (None, *offered):
        choices = " or ".join(map(repr, offered))
        raise InputError(f"{operation} has no {implementation!r} kernel. Use None, or {choices}.")
    if implementation == "native" and (reason := why_unavailable()):
        raise InputError(f"The native kernels cannot run: {reason}. Or use implementation=None.")
    if implementation == "pallas" and (reason := cards.why_no_pallas()):
        raise InputError(f"The Pallas kernels cannot run: {reason}. Use implementation=None.")


def check_model_implementation(implementation: str | None) -> None:
    check_implementation(implementation, "A model", get_args(Implementation))


def dispatch(
    implementation: Implementation | None,
    reference: Callable[..., T],
    *operands: Any,
    native: Callable[..., T] | None = None,
    native_pays: bool = True,
    pallas: cards.PallasKernel | None = None,
    cudnn: Callable[..., T] | None = None,
) -> T:
    """Run the kernel that is asked for, or by default the fastest known. Derivatives come from `reference`.

    A model gives all its operations one name, so those with no kernel of that name run `reference`.
    """
    check_model_implementation(implementation)
    named = {"native": native, "pallas": pallas}.get(implementation or "")
    by_platform: dict[str, Any] = {}
    if implementation is None:
        if native and native_pays and not why_unavailable():
            by_platform["cpu"] = native
        if pallas and pallas.pays:
            # Until the card has been tuned, no Pallas kernel is known to be right on it.
            winner = winners().get(pallas.name, "cudnn")
            if kernel := {"pallas": pallas, "cudnn": cudnn}.get(winner):
                by_platform["cuda"] = kernel
    if only_for_cpu.value:
        named, by_platform = named or by_platform.get("cpu"), {}
    if not named and not by_platform:
        return reference(*operands)

    @jax.custom_jvp
    def run(*operands: Any) -> Any:
        if named:
            return named(*operands)
        # The choice is made when lowering, so one traced function serves every platform.
        return jax.lax.platform_dependent(*operands, **by_platform, default=reference)

    run.defjvp(lambda primals, tangents: jax.jvp(reference, primals, tangents))
    return run(*operands)
