"""The trials of `jaxformers tune`, as a section of the report. Nothing is stored."""

import itertools

from benchmarks.gpu.timing import table
from jaxformers.tuning.cases import CASES
from jaxformers.tuning.trial import trial
from jaxformers.tuning.tune import rivals_of_xla


def check(tiny: bool) -> tuple[str, bool]:
    """With whether every kernel was right."""
    rows = []
    for kernel, make in CASES.items():
        for back_end in rivals_of_xla(kernel):
            gain, fault = trial(itertools.islice(make(), 1 if tiny else None), back_end)
            rows.append([kernel, back_end, gain or "", fault or "yes"])
    return table(["Kernel", "Back end", "Gain over XLA", "Right"], rows), all(row[-1] == "yes" for row in rows)
