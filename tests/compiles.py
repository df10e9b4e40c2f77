"""The programs that XLA compiles: counting them, and keeping them between runs."""

import contextlib
import hashlib
import os
import platform

import jax
import platformdirs
from jax._src import compilation_cache

from jaxformers.cache import fingerprints

FOLDER = platformdirs.user_cache_path("jaxformers-tests") / "one-device"
# Another worker may be writing the program, which is then compiled again.
UNREADABLE = "ignore:Error reading persistent compilation cache"


def keep_programs():
    """For this process and those that it starts. JAX's key covers the program, its own version and XLA's flags."""
    machine = hashlib.sha256(repr((fingerprints.processor(), platform.python_version())).encode()).hexdigest()[:16]
    settings = {"jax_compilation_cache_dir": str(FOLDER / machine), "jax_persistent_cache_min_compile_time_secs": 0}
    for name, value in settings.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)
    put = compilation_cache.put_executable_and_time

    # Once read back, a program for several CPU devices may begin its collectives in any order, and then hangs.
    def put_if_for_one_device(key, name, executable, *others, **options):
        if len(executable.local_devices()) == 1:
            put(key, name, executable, *others, **options)

    compilation_cache.put_executable_and_time = put_if_for_one_device


@contextlib.contextmanager
def compiled_programs():
    """A list that gains an entry for each program that is compiled or read from the cache in the block."""
    compiled = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            compiled.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield compiled
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def equations(jaxpr):
    """In order, with those of each call after it, as often as it is made."""
    for equation in jaxpr.eqns:
        yield equation
        if "jaxpr" in equation.params:
            yield from equations(equation.params["jaxpr"])
