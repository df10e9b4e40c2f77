"""Holding every engine to AVX2 on a CPU that has more."""

import hashlib
import os
from functools import partial
from pathlib import Path

from benchmarks.cache import cached
from benchmarks.compiling import build, library
from benchmarks.engines import CAP_VARIABLE

_SOURCE = Path(__file__).with_suffix(".c")
_SWITCHES = {
    CAP_VARIABLE: "1",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "CT2_FORCE_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}


def cap_at_avx2() -> bool:
    """Cap the processes that this one starts. Returns whether that holds for engines with no switch of their own."""
    os.environ.update(_SWITCHES)
    if not library(_SOURCE).can_cap():
        return False
    name = f"cap-{hashlib.sha256(_SOURCE.read_bytes()).hexdigest()[:16]}.so"
    os.environ["LD_PRELOAD"] = str(cached(name, partial(build, _SOURCE, flags=("-DPRELOADED",))))
    return True
