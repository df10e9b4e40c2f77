"""The tile code on its own: under sanitizers, for Arm under an emulator, and for VNNI and AMX on stand-ins."""

import json
import platform
import shutil
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxformers.kernels.attention import attention
from jaxformers.kernels.cpu import library
from jaxformers.kernels.gating import gate
from jaxformers.kernels.look_up import take_rows
from jaxformers.kernels.norm import layer_norm
from jaxformers.kernels.rotary import rotate_heads
from tests.kernels.cases import ACTIVATIONS, advanced, assert_matches, attend_in_pages, cases_for, sampled

SOURCES = Path(library.__file__).parent
SETS = json.loads((SOURCES / "instruction_sets.json").read_text())


SANITIZED = ["-Og", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
# With AVX_VNNI, rows are rounded as on a CPU that has AMX. Its instructions are not used.
AMX_IN_SOFTWARE = [
    *SETS["x86_64"]["avx_vnni"],
    "-DAMX",
    f'-DAMX_STAND_IN="{Path(__file__).with_name("amx_stand_in.h")}"',
]


def build(folder, compiler, name, flags, main="run_tiles"):
    program = folder / main
    sources = [SOURCES / ("amx.cc" if name == "amx" else "tiles.cc"), Path(__file__).with_name(f"{main}.cc")]
    command = [compiler, "-std=c++17", f"-DINSTRUCTION_SET={name}", f"-I{SOURCES}", *flags, *sources, "-o", program]
    subprocess.run(command, check=True)
    return program


def describe(case, expected):
    """The kernel's name and numbers, as run_tiles.cc reads them."""
    if case.kernel is gate:
        groups, activation = case.options["groups"], ACTIVATIONS.index(case.options["activation"])
        return "gate", [len(expected), groups, expected.shape[1] // groups, activation]
    first, second = case.operands[:2]
    if case.kernel is rotate_heads:
        return "rotate_heads", [*first.shape[1:], second.cos.shape[-1], case.options["epsilon"], case.options["offset"]]
    if case.kernel is advanced:
        weights = case.operands[2]
        return "delta_rule", [*second.qkv.shape[1:3], *weights.matrices, weights.filters.shape[2], weights.state_size]
    if case.kernel is take_rows:
        return "int8_rows", [len(second), *first.shape]
    if case.kernel is attention:
        mask, joined = case.operands[3], [int(operand.ndim == 5) for operand in case.operands[:3]]
        sizes = [*first.shape[:2], second.shape[1], expected.shape[2], second.shape[2], first.shape[-1]]
        return "attention", [
            *sizes,
            case.options["scale"],
            int(mask.causal),
            mask.window or 0,
            *joined,
            int(case.is_coarse),
        ]
    if case.kernel is attend_in_pages:
        sizes = [*second.shape[1:], first.stored.shape[3], *first.stored.shape[:2]]
        return "paged_attention", [*sizes, case.options["scale"], case.options["window"] or 0]
    if case.kernel is sampled:
        return "sample", [*first.shape, second.shape[2], expected.shape[2]]
    if case.kernel is layer_norm:
        return "layer_norm", [
            *first.shape,
            *(float(case.options[key]) for key in ("epsilon", "centres", "offset", "adds_after")),
        ]
    numbers = [*first.shape, second.shape[0], ACTIVATIONS.index(case.options["activation"])]
    if str(second.dtype) in ("int8", "int4"):
        return second.dtype, numbers
    return "float", [*numbers, ("float32", "bfloat16", "float16").index(str(second.dtype))]


def check_all_cases(command, folder, instruction_set):
    for name, (case, expected) in cases_for(instruction_set).items():
        kernel, numbers = describe(case, expected)
        if instruction_set == "amx" and kernel not in ("int8", "int4"):
            continue
        arrays = jax.tree.leaves(case.operands, is_leaf=lambda operand: operand is None)
        files = [folder / str(index) for index in range(len(arrays))]
        for file, array in zip(files, arrays, strict=True):
            file.write_bytes(b"" if array is None else np.asarray(array).tobytes())
        ran = subprocess.run(
            [*command, kernel, *map(str, [expected.size, *numbers]), "--", *files], capture_output=True
        )
        assert (ran.returncode, ran.stderr.decode()) == (0, ""), name
        assert_matches(np.frombuffer(ran.stdout, np.float32).reshape(expected.shape), expected, name, case)


@pytest.mark.sweep
@pytest.mark.slow
@pytest.mark.parametrize("name", SETS.get(platform.machine(), {}))
def test_clean_under_sanitizers(name, tmp_path):
    flags, runs_here = SETS[platform.machine()][name], library.select(name)
    if name == "avx_vnni" and not runs_here:  # AVX-512 has the same instructions, in another encoding.
        flags, runs_here = [*flags, '-DVEX=""'], library.select("avx512_vnni")
    library.select()
    if not runs_here or not shutil.which("g++"):
        pytest.skip(f"needs g++ and a CPU with {name}")
    check_all_cases([build(tmp_path, "g++", name, [*flags, *SANITIZED])], tmp_path, name)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++") or platform.machine() != "x86_64", reason="needs g++ on x86-64")
class TestAmxInSoftware:
    def test_it_matches_the_reference_and_keeps_the_tiles_rules(self, tmp_path):
        check_all_cases([build(tmp_path, "g++", "amx", [*AMX_IN_SOFTWARE, *SANITIZED])], tmp_path, "amx")

    def test_it_is_the_default_only_if_it_is_right_and_faster(self, tmp_path):
        program = build(tmp_path, "g++", "amx", [*AMX_IN_SOFTWARE, *SANITIZED], main="run_trial")
        assert subprocess.run([program], capture_output=True, text=True, check=True).stdout == "1 0 0 0"


@pytest.mark.sweep
@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++") or platform.machine() != "x86_64", reason="needs g++ on x86-64")
@pytest.mark.parametrize(("name", "flag"), [("avx512_vnni", "-DAVX512_STAND_IN"), ("avx_vnni", "-DAVX_VNNI")])
def test_vnni_in_software_matches_the_reference(name, flag, tmp_path):
    """So a machine with AVX2 alone still checks the tiles' shapes and arithmetic for the wider sets."""
    stand_in = ["-include", Path(__file__).with_name("vnni_stand_in.h"), flag, "-Wno-psabi"]
    program = build(tmp_path, "g++", name, [*SETS["x86_64"]["avx2"], *stand_in, "-Og", "-fsanitize=address"])
    check_all_cases([program], tmp_path, name)


@pytest.mark.slow
def test_arm_matches_the_reference(tmp_path):
    compiler, emulator = shutil.which("aarch64-linux-gnu-g++"), shutil.which("qemu-aarch64")
    if not compiler or not emulator:
        pytest.skip("needs Debian's g++-aarch64-linux-gnu and qemu-user")
    program = build(tmp_path, compiler, "arm_dotprod", [*SETS["aarch64"]["arm_dotprod"], "-O2", "-static"])
    check_all_cases([emulator, "-cpu", "max", program], tmp_path, "arm_dotprod")
