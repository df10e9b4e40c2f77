import re

from benchmarks import readme


def test_the_generated_parts_are_current():
    text = readme.README.read_text("utf-8")
    emptied, count = re.subn(r"^\|.*\n(?=(\|.*\n)*<!-- end)", "", text, flags=re.M)
    assert count > 15
    assert readme.generated(emptied) == text, "Run `python -m benchmarks.readme`."
