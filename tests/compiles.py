"""Counting the programs that XLA compiles."""

import contextlib

import jax


@contextlib.contextmanager
def compiled_programs():
    """A list that gains an entry for each compilation in the block, whoever asks for it."""
    compiled = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            compiled.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield compiled
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
