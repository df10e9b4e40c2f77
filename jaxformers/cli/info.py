"""The `info` command."""

import platform

import click

from jaxformers import __version__
from jaxformers.threads import thread_count


@click.command()
def info() -> None:
    """Show versions, devices, which kernels are in use, and the cache."""
    from importlib import metadata

    import jax

    from jaxformers.kernels.cpu import library
    from jaxformers.kernels.gpu import cards

    lines = {"jaxformers": __version__, "python": platform.python_version()}
    lines |= {name: metadata.version(name) for name in ("jax", "jaxlib", "flax", "tokenizers")}
    lines["devices"] = ", ".join(f"{device.device_kind} {device.id}" for device in jax.devices())
    lines["threads"] = str(thread_count())
    if cards.card():
        lines["kernels"] = _describe_winners()
    elif jax.default_backend() != "cpu":
        lines["kernels"] = "XLA"
    elif reason := library.why_unavailable():
        lines["kernels"] = f"XLA only, so int8 is slower than float32. No native kernels: {reason}"
    else:
        native = f"native ({library.select()}) for attention, norms and products"
        lines["kernels"] = f"{native}; XLA for many rows of bfloat16, and for the rest"
    if reason := cards.why_no_pallas():
        lines["pallas"] = f"no kernels: {reason}"
    else:
        lines["pallas"] = 'implementation="pallas" takes every kernel'
    lines["cache"] = _describe_cache()
    for name, value in lines.items():
        click.echo(f"{name + ':':12}{value}")


def _describe_winners() -> str:
    from jaxformers.kernels.gpu import cards
    from jaxformers.kernels.gpu.winners import winners

    if not (chosen := winners()):
        untuned = "cuDNN for 16-bit attention; XLA for the rest" if cards.has_cudnn_attention() else "XLA"
        return f"{untuned}. `jaxformers tune` has not been run for this card and these versions"
    parts = []
    for back_end, title in (("pallas", "Pallas"), ("cudnn", "cuDNN")):
        if won := [kernel for kernel, winner in chosen.items() if winner == back_end]:
            parts.append(f"{title} for {', '.join(won)}")
    return "; ".join([*parts, "XLA for the rest"]) if parts else "XLA"


def _describe_cache() -> str:
    from jaxformers.cache.folder import user_cache

    cache = user_cache()
    return f"{cache.folder} ({cache.size() / 1e6:.1f} of {cache.limit / 1e6:g} MB)" if cache else "off"
