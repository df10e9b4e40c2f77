"""The `info` command."""

import platform

import click

from jaxformers import __version__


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
    if cards.card():
        chosen = [f"Pallas for {', '.join(cards.default_kernels())}"] if cards.default_kernels() else []
        if cards.has_cudnn_attention() and "attention" not in cards.default_kernels():
            chosen.append("cuDNN for 16-bit attention")
        lines["kernels"] = "; ".join([*chosen, "XLA for the rest"]) if chosen else "XLA"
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
        measured = "" if cards.default_kernels() else "; none is the default, since none has measured faster here"
        lines["pallas"] = f'implementation="pallas" takes every kernel{measured}'
    lines["cache"] = _describe_cache()
    for name, value in lines.items():
        click.echo(f"{name + ':':12}{value}")


def _describe_cache() -> str:
    from jaxformers.cache.folder import user_cache

    cache = user_cache()
    return f"{cache.folder} ({cache.size() / 1e6:.1f} of {cache.limit / 1e6:g} MB)" if cache else "off"
