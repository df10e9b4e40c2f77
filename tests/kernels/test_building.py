"""setup.py leaves out only the instruction sets that a toolchain cannot build."""

import json
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# Stands for g++ and the linker. It writes its arguments as its output, and refuses what the test tells it to.
COMPILER = """#!/bin/sh
for word in "$@"; do [ "$last" = -o ] && output=$word; last=$word; done
case "$*" in $REFUSED) exit 1;; esac
echo "$*" > "$output"
"""


def build(folder, refused, **environment):
    """The command that compiled the binding, and those that compiled the objects that were linked to it."""
    compiler = folder / "compiler"
    compiler.write_text(COMPILER)
    compiler.chmod(0o755)
    tools = dict.fromkeys(("CC", "CXX", "LDSHARED", "LDCXXSHARED"), str(compiler))
    command = [sys.executable, "setup.py", "-q", "build_ext", "--build-lib", folder, "--build-temp", folder]
    subprocess.run(command, cwd=ROOT, env=os.environ | tools | {"REFUSED": refused} | environment, check=True)
    (library,) = folder.rglob("libjaxformers.so")
    binding, *tiles = (Path(word).read_text() for word in library.read_text().split() if word.endswith(".o"))
    sets = {re.search(r"INSTRUCTION_SET=(\w+)", line)[1]: line for line in tiles}
    assert {name.lower() for name in re.findall(r"-DHAS_(\w+)", binding)} == set(sets)
    return sets


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64")
def test_an_assembler_without_avx_vnni_keeps_the_other_sets(tmp_path):
    assert set(build(tmp_path, refused="*-DAVX_VNNI*")) == {"amx", "avx512_vnni", "avx2"}


def test_a_universal_build_compiles_each_set_for_its_own_machine(tmp_path):
    sets = build(tmp_path, refused="nothing", ARCHFLAGS="-arch arm64 -arch x86_64")
    known = json.loads((ROOT / "jaxformers/kernels/cpu/instruction_sets.json").read_text())
    expected = dict.fromkeys(known["x86_64"], "x86_64") | dict.fromkeys(known["aarch64"], "arm64")
    assert {name: re.findall(r"-arch (\w+)", line)[-1] for name, line in sets.items()} == expected
