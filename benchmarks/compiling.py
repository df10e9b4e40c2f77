"""Small C files, built on the machine that runs them."""

import ctypes
import os
import shlex
import subprocess
import tempfile
from pathlib import Path


def build(source: Path, output: Path, flags: tuple[str, ...] = ()) -> None:
    """Raises OSError if there is no compiler, or if it fails."""
    command = [*shlex.split(os.environ.get("CC", "cc")), "-O3", "-shared", "-fPIC", source, "-o", output, *flags]
    # The cap at AVX2 answers faults with a handler, which a compiler replaces with its own.
    built = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"LD_PRELOAD": ""})
    if built.returncode:
        raise OSError(f"compiling {source.name} failed: {built.stderr.strip()}")


def library(source: Path, *flags: str) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch) / f"{source.stem}.so"
        build(source, output, flags)
        return ctypes.CDLL(str(output))
