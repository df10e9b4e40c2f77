"""Compiling for an H100 from its description. It needs JAX's CUDA plugin and NVIDIA's ptxas, but no card or driver."""

import contextlib
import functools
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

from jaxformers.kernels.gpu.cards import Card

H100 = Card("NVIDIA H100 80GB HBM3", 9)
_DESCRIPTION = f"""
gpu_device_info {{
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048 core_count: 132 fpus_per_core: 128
  shared_memory_per_block: 49152 shared_memory_per_core: 233472 shared_memory_per_block_optin: 232448
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 clock_rate_ghz: 1.98 device_memory_size: 84978434048
  registers_per_core_limit: 65536 registers_per_block_limit: 65536 cuda_compute_capability {{ major: 9 }}
}}
platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 12 }} runtime_version {{ major: 13 }}
device_description_str: "{H100.kind}"
"""
_PTXAS = (
    r"entry function '(\w+?)_mosaic_gpu_kernel.*?(\d+) bytes stack frame, (\d+) bytes spill stores.*?Used (\d+) reg"
)


class PallasUse(NamedTuple):
    """What ptxas says of a kernel."""

    name: str
    registers: int
    spilled: int
    """Bytes that a thread keeps in memory: for want of registers, or for an array on its stack."""


class Compiled(NamedTuple):
    hlo: str
    temporary_bytes: int
    pallas: list[PallasUse]
    """Those that this process had not compiled before."""


def use_toolchain() -> None:
    """Before JAX starts."""
    import nvidia

    (ptxas,) = (found for folder in nvidia.__path__ for found in Path(folder).glob("*/bin/ptxas"))
    root = ptxas.parents[1]
    os.environ.update(CUDA_ROOT=str(root), XLA_FLAGS=f"--xla_gpu_cuda_data_dir={root}", MOSAIC_GPU_DUMP_PTXAS="1")
    jax.config.update("jax_platforms", "cpu")


@functools.cache
def _place() -> Any:
    topology = topologies.get_topology_desc("h100", "cuda", target_config=_DESCRIPTION, topology="1x1x1")
    return jax.sharding.make_single_device_sharding(topology.devices[0])


def compile_for_h100(jitted: Any, *arguments: Any, **static: Any) -> Compiled:
    """`arguments` are arrays or their shapes."""
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=_place()), arguments)
    lowered = jitted.lower(*shapes, **static)
    with tempfile.TemporaryFile("w+") as log:
        with _printing_to(log.fileno()):
            compiled = lowered.compile({"xla_gpu_autotune_level": 0})  # Tuning would run kernels.
        log.seek(0)
        found = re.findall(_PTXAS, log.read(), re.DOTALL)
    pallas = [PallasUse(name, int(used), max(int(stack), int(spilled))) for name, stack, spilled, used in found]
    return Compiled(compiled.as_text(), compiled.memory_analysis().temp_size_in_bytes, pallas)


@contextlib.contextmanager
def _printing_to(descriptor: int) -> Iterator[None]:
    """The compiler prints from C++."""
    before = os.dup(1)
    os.dup2(descriptor, 1)
    try:
        yield
    finally:
        os.dup2(before, 1)
        os.close(before)
