"""Choosing each kernel's back end, and keeping the choice."""

import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import jax

from jaxformers.errors import InputError
from jaxformers.kernels.gpu import cards, winners
from jaxformers.tuning.trial import Verdict

# A back end must win by more than noise.
_LEAST_GAIN = 1.05
_TRIAL, _MOST_SECONDS = [sys.executable, "-P", "-m", "jaxformers.tuning.trial"], 300


def tune(report: Callable[[str, dict[str, Verdict], str], None]) -> Path:
    """`report(kernel, verdicts, winner)` is told of each in turn. Returns the file that holds the winners."""
    if cards.card() is None:
        kind = jax.local_devices()[0].device_kind
        raise InputError(f"There is no NVIDIA card to tune: JAX's device is {kind!r}. Only such a card needs tuning.")
    if (file := winners.record_file()) is None:
        raise InputError("The winners are kept in the cache, which JAXFORMERS_CACHE turns off. Give it a folder.")
    chosen = {}
    for kernel in cards.KERNELS:
        verdicts = {back_end: _trial_apart(kernel, back_end) for back_end in rivals_of_xla(kernel)}
        chosen[kernel] = winner_of(verdicts)
        report(kernel, verdicts, chosen[kernel])
    winners.store(file, chosen)
    if winners.winners() != chosen:
        raise OSError(f"{file} could not be written. Point JAXFORMERS_CACHE at a folder of your own.")
    return file


def rivals_of_xla(kernel: str) -> list[str]:
    has_cudnn = kernel in ("attention", "packed_attention") and cards.has_cudnn_attention()
    return ["cudnn"] * has_cudnn + ["pallas"] * (cards.why_no_pallas() is None)


def winner_of(verdicts: dict[str, Verdict]) -> str:
    gains = {name: verdict.gain for name, verdict in verdicts.items() if verdict.fault is None}
    gains["xla"] = _LEAST_GAIN
    return max(gains, key=gains.__getitem__)


def _trial_apart(kernel: str, back_end: str) -> Verdict:
    """In a process of its own, since a faulty kernel can hang, or leave the card unusable for the rest of one."""
    try:
        ran = subprocess.run([*_TRIAL, kernel, back_end], capture_output=True, text=True, timeout=_MOST_SECONDS)
    except subprocess.TimeoutExpired:
        return Verdict(fault=f"it did not end within {_MOST_SECONDS} s")
    if ran.returncode:
        cause = ran.stderr.strip().rpartition("\n")[2][:300]
        return Verdict(fault=f"it failed with status {ran.returncode}. {cause}".strip())
    return Verdict(*json.loads(ran.stdout.splitlines()[-1]))
