"""With `--strict-skips`, as in CI, a test that skips for a reason not listed here fails."""

import re

import pytest

ALLOWED = (
    r"there is no folder of test data",
    r"(Salesforce/ctrl|google-bert/bert-base-chinese) is unavailable",  # CI's copy of the Hub lacks these.
    r"(this CPU or build lacks|needs g\+\+ and a CPU with) (amx|avx512_vnni|avx_vnni|arm_dotprod)",
    r"needs a machine with (a|no) (card|accelerator)",
)
ALLOWED_WITHOUT_PYTORCH = (
    r"(torch|transformers|sentence_transformers|peft|trl|datasets|pandas|pyarrow|iree)[\w.]* is not installed",
)


def pytest_addoption(parser):
    parser.addoption("--strict-skips", action="store_true", help="fail a skip that tests/skips.py does not list")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return _judge((yield), item.config)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return _judge((yield), collector.config)


def _judge(report, config):
    if not (report.skipped and config.getoption("strict_skips")):
        return report
    if hasattr(report, "wasxfail"):
        reason = f"expected to fail: {report.wasxfail}"
        del report.wasxfail
    else:
        reason = report.longrepr[2].removeprefix("Skipped: ")
    allowed = ALLOWED + (ALLOWED_WITHOUT_PYTORCH if config.getoption("without_pytorch", False) else ())
    if not any(re.match(pattern, reason) for pattern in allowed):
        report.outcome = "failed"
        report.longrepr = f"Skipped for a reason that tests/skips.py does not list: {reason}"
    return report
