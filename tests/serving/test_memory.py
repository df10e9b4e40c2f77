import platform
import subprocess
import sys

import pytest

# Blocks too small to be mapped on their own, with a live one after them, are what glibc would keep.
PROGRAM = """
import time
from jaxformers.serving import memory

def resident_mb():
    return int(open("/proc/self/statm").read().split()[1]) * 4096 // 10**6

memory._SECONDS_BETWEEN_TRIMS = 0.01
blocks = [b"x" * 100_000 for _ in range(2000)]
del blocks[:-1]
before = resident_mb()
with memory.returning_freed_memory():
    for _ in range(3000):
        if resident_mb() < before - 150:
            break
        time.sleep(0.01)
print(before - resident_mb())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_freed_memory_goes_back_to_the_system():
    assert int(subprocess.check_output([sys.executable, "-c", PROGRAM])) > 150
