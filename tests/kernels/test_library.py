"""Kernels that were built for another version of XLA's custom-call interface."""

import shutil
import subprocess
import sys

import jax
import pytest

from jaxformers.kernels.cpu import library

# Handlers that answer XLA's query for their version, and compute nothing.
SOURCE = """
#include "xla/ffi/api/c_api.h"
static XLA_FFI_Error* describe(XLA_FFI_CallFrame* frame) {
  XLA_FFI_Metadata* metadata = ((XLA_FFI_Metadata_Extension*)frame->extension_start)->metadata;
  metadata->api_version.major_version = MAJOR;
  metadata->api_version.minor_version = MINOR;
  return 0;
}
#define HANDLER(name) extern "C" XLA_FFI_Error* jaxformers_##name(XLA_FFI_CallFrame* frame) { return describe(frame); }
extern "C" const char* jaxformers_select(const char*) { return "any"; }
extern "C" void jaxformers_limit_threads(int) {}
extern "C" int jaxformers_ffi_major() { return MAJOR; }
extern "C" int jaxformers_ffi_minor() { return MINOR; }
"""
VERSIONS = {
    "too-old": ("0", "0"),
    "too-new": ("XLA_FFI_API_MAJOR", "XLA_FFI_API_MINOR+1"),
    "another-major": ("XLA_FFI_API_MAJOR+1", "0"),
}
# In a process of its own, where the kernels are loaded before JAX has started.
PROGRAM = """
import pathlib, sys
import jax.numpy as jnp, numpy as np, pytest
from jaxformers.kernels.backends import dispatch
from jaxformers.kernels.cpu import library

for path in sys.argv[1:]:
    library._PATH = pathlib.Path(path)
    library._load.cache_clear()
    with pytest.warns(UserWarning, match="XLA runs in place of the native kernels.*custom-call interface"):
        assert library.why_unavailable()
    assert dispatch(None, jnp.sum, jnp.ones(2), native=jnp.prod) == 2
    with pytest.raises(ValueError, match="cannot run.*custom-call interface"):
        dispatch("native", jnp.sum, np.ones(2), native=jnp.prod)
"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="g++ is not installed")
def test_kernels_for_another_interface_give_way_to_xla(tmp_path):
    source = SOURCE + "".join(f"HANDLER({target})\n" for target in library._TARGETS)
    paths = [tmp_path / f"{name}.so" for name in VERSIONS]
    for path, (major, minor) in zip(paths, VERSIONS.values(), strict=True):
        flags = ["-shared", "-fPIC", f"-I{jax.ffi.include_dir()}", f"-DMAJOR={major}", f"-DMINOR={minor}"]
        subprocess.run(["g++", *flags, "-o", path, "-x", "c++", "-"], input=source, text=True, check=True)
    ran = subprocess.run([sys.executable, "-c", PROGRAM, *paths], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
