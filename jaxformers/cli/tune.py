"""The `tune` command."""

import os
from typing import Any

import click


@click.command()
def tune() -> None:
    """Check and time the kernels on this NVIDIA card, and make the winners its default."""
    # The trials run in other processes, which need the card's memory. JAX reads this when it starts.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ["JAX_TRACEBACK_FILTERING"] = "off"  # So that a failed trial's last line is its error.
    from jaxformers.tuning import tune

    def report(kernel: str, verdicts: dict[str, Any], winner: str) -> None:
        found = [f"{name}: {one.fault or f'{one.gain:.2f} times as fast as XLA'}" for name, one in verdicts.items()]
        click.echo(f"{kernel:26}{winner:8}{'; '.join(found)}".rstrip())

    click.echo(f"The winners are kept in {tune.tune(report)}")
