"""The `info` command."""

import platform
from importlib import metadata

import click

from jaxformers import __version__


@click.command()
def info() -> None:
    """Show versions, devices and which kernels are in use."""
    import jax

    from jaxformers.kernels.cpu import library

    lines = {"jaxformers": __version__, "python": platform.python_version()}
    lines |= {name: metadata.version(name) for name in ("jax", "jaxlib", "flax", "tokenizers")}
    lines["devices"] = ", ".join(f"{device.device_kind} {device.id}" for device in jax.devices())
    if jax.default_backend() != "cpu":
        lines["kernels"] = "XLA"
    elif reason := library.why_unavailable():
        lines["kernels"] = f"XLA only, so int8 is slower than float32. No native kernels: {reason}"
    else:
        lines["kernels"] = (
            f"native ({library.select()}) for attention, layer norm, int8, float16 and small products; XLA for the rest"
        )
    for name, value in lines.items():
        click.echo(f"{name + ':':12}{value}")
