"""What a parity check found."""

import dataclasses
import math
from typing import Any

from jaxformers.checkpoints.agreement import Difference, is_within


@dataclasses.dataclass(frozen=True, repr=False)
class ParityReport:
    """True if the check passed. It prints as a table.

    >>> report = jf.check_parity("sentence-transformers/all-MiniLM-L6-v2")
    >>> report.first_failure, report.differences[0].name
    (None, 'embeddings')
    """

    dtype: str
    tolerance: float
    differences: tuple[Difference, ...]
    """In the order of computing: "embeddings", "layer 0" and so on, then the outputs by their own names."""

    @property
    def first_failure(self) -> str | None:
        """The first layer or output past the tolerance. Those after it inherit its error."""
        return next((one.name for one in self.differences if not is_within(one, self.dtype, self.tolerance)), None)

    @property
    def passed(self) -> bool:
        """Whether every layer and output is within the tolerance."""
        return self.first_failure is None

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        lines = [f"{'':14}{'largest error':>15}{'relative error':>16}{'cosine':>12}"]
        for one in self.differences:
            mark = "" if is_within(one, self.dtype, self.tolerance) else "  *"
            lines.append(f"{one.name:14}{one.max_error:15.2e}{one.relative_error:16.2e}{one.cosine:12.7f}{mark}")
        unit = ", per 100 at values above 100" if self.dtype == "float32" else " of relative error"
        limit = f"the {self.dtype} tolerance ({self.tolerance:g}{unit})"
        verdict = f"Passed: all within {limit}." if self else f"Failed: {self.first_failure} is the first past {limit}."
        return "\n".join([*lines, verdict])


def report_as_json(report: ParityReport) -> dict[str, Any]:
    def finite(value: Any) -> Any:
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return {
        "passed": report.passed,
        "first_failure": report.first_failure,
        "dtype": report.dtype,
        "tolerance": report.tolerance,
        "measure": "scaled_error" if report.dtype == "float32" else "relative_error",
        "differences": [{key: finite(value) for key, value in vars(one).items()} for one in report.differences],
    }
