"""The cache folder itself, and the commands' compiled programs."""

import os
import subprocess
import sys
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from jaxformers.cache import fingerprints
from jaxformers.cache.folder import Cache, check, user_cache
from jaxformers.cli import main
from jaxformers.cli.cached_programs import cached_programs
from tests.cache.damage import flip, replace_folder_by_file, truncate

EMBEDDER = Path(__file__).parents[1] / "fixtures" / "saved-v1" / "float32"


@pytest.fixture
def jax_settings(monkeypatch):
    """Sets JAX's settings as a user would. They start with no cache of the tests' own."""
    before = {name: value for name, value in jax.config.values.items() if "compil" in name or "persistent" in name}
    for name in before:
        monkeypatch.delenv(name.upper(), raising=False)
    jax.config.update("jax_compilation_cache_dir", None)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 1.0)
    reset_cache()

    def choose(name, value):
        monkeypatch.setenv(name.upper(), str(value))
        jax.config.update(name, value)

    yield choose
    for name, value in before.items():
        if jax.config.values[name] != value:
            jax.config.update(name, value)
    reset_cache()


def write(folder, size, file="data"):
    folder.mkdir(parents=True)
    (folder / file).write_bytes(bytes(size))
    return folder


def truncate_before_its_checksum(path):
    """As a kill in the middle of a write does."""
    truncate(path)
    path.with_name(f"{path.name}.crc").unlink()


def test_the_entries_used_longest_ago_go_first_and_nothing_else_does(tmp_path):
    cache = Cache(tmp_path, 2500)
    entries = [write(cache.entry(kind, age), 1000) for age, kind in enumerate(["programs", "int8", "programs"])]
    draft, thesis = write(tmp_path / f".{entries[1].name}.0a.partial", 1000), write(tmp_path / "thesis", 5000)
    for age, folder in enumerate([thesis, draft, *entries]):
        os.utime(folder, (age, age))
    assert check(entries[0])
    cache.trim()
    assert set(tmp_path.iterdir()) == {thesis, entries[0], entries[2]}


def test_the_environment_moves_bounds_or_turns_off_the_cache(cache, monkeypatch, capfd):
    write(cache.entry("int8"), 300_000)
    monkeypatch.setenv("JAXFORMERS_CACHE_MB", "2")
    assert main(["info"]) == 0 and f"{cache.folder} (0.3 of 2 MB)" in capfd.readouterr().out
    monkeypatch.setenv("JAXFORMERS_CACHE_MB", "2GB")
    assert main(["info"]) == 1 and "JAXFORMERS_CACHE_MB is '2GB'" in capfd.readouterr().err
    monkeypatch.setenv("JAXFORMERS_CACHE", "off")
    assert user_cache() is None


def is_a_hit(cache):
    """Compile a function that this process has not seen, though the cache may have."""
    events = []

    def listen(event, **details):
        events.append(event)

    jax.monitoring.register_event_listener(listen)
    try:
        with warnings.catch_warnings(action="error"), cached_programs(cache):
            assert jax.jit(lambda x: x * 2)(np.float32(3)) == 6
    finally:
        jax.monitoring.unregister_event_listener(listen)
    return "/jax/compilation_cache/cache_hits" in events


def test_a_program_is_kept_for_this_cpu_only(cache, jax_settings, monkeypatch):
    before = dict(jax.config.values)
    assert [is_a_hit(cache), is_a_hit(cache)] == [False, True]
    assert dict(jax.config.values) == before
    monkeypatch.setattr(fingerprints, "processor", lambda: ("another",))
    assert not is_a_hit(cache)


@pytest.mark.parametrize("damage", [flip, truncate, truncate_before_its_checksum, replace_folder_by_file])
def test_a_damaged_program_is_quietly_made_again(cache, jax_settings, damage):
    is_a_hit(cache)
    damage(*cache.folder.glob("programs-*/*-cache"))
    assert [is_a_hit(cache), is_a_hit(cache)] == [False, True]


def test_an_altered_program_never_reaches_jax(cache, jax_settings):
    """With Zstandard, JAX has no checksum of its own, and would run it."""
    is_a_hit(cache)
    (program,) = cache.folder.glob("programs-*/*-cache")
    flip(program)
    with cached_programs(cache):
        assert not program.exists()


def test_a_program_runs_when_another_command_has_evicted_its_entry(cache, jax_settings):
    with warnings.catch_warnings(action="error"), cached_programs(cache):
        assert jax.jit(lambda x: x * 2)(np.float32(3)) == 6
        Cache(cache.folder, 0).trim()
        assert jax.jit(lambda x: x * 3)(np.float32(3)) == 9
    assert cache.size() == 0


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("jax_compilation_cache_dir", "own"),
        ("jax_enable_compilation_cache", False),
        ("jax_compilation_cache_max_size", 0),
        ("jax_persistent_cache_min_compile_time_secs", 1000.0),
    ],
)
def test_a_users_own_jax_settings_win(cache, jax_settings, setting, value, tmp_path):
    value = str(tmp_path / value) if value == "own" else value
    jax_settings(setting, value)
    with cached_programs(cache):
        assert jax.config.values[setting] == value
        jax.jit(lambda x: x * 2)(np.float32(3))
    assert cache.size() == 0


@pytest.mark.slow
def test_the_library_keeps_no_program_and_a_second_command_compiles_nothing(cache, tmp_path):
    (tmp_path / "in.txt").write_text("the cat")
    code = f"""
import pathlib, jax
before = dict(jax.config.values)
import jaxformers as jf, jaxformers.cli
for name in jf.__all__:
    getattr(jf, name)
jf.Embedder({str(EMBEDDER)!r}).embed("the cat")
assert before.items() <= jax.config.values.items() and not pathlib.Path({str(cache.folder)!r}).exists()

events = []
jax.monitoring.register_event_listener(lambda event, **details: events.append(event.split("/")[-1]))
for expected, unexpected in ("cache_misses", "cache_hits"), ("cache_hits", "cache_misses"):
    events.clear(), jax.clear_caches()
    assert jaxformers.cli.main(["embed", {str(tmp_path / "in.txt")!r}, "--model", {str(EMBEDDER)!r}]) == 0
    assert expected in events and unexpected not in events, events
"""
    settings = {name: value for name, value in os.environ.items() if "CACHE" not in name or name[:4] != "JAX_"}
    ran = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=settings)
    assert (ran.returncode, ran.stderr) == (0, "")
    first, second = ran.stdout.splitlines()
    assert first == second


def test_a_command_runs_without_a_usable_folder(jax_settings, tmp_path, monkeypatch, capfd):
    (tmp_path / "in.txt").write_text("the cat")
    monkeypatch.setenv("JAXFORMERS_CACHE", str(tmp_path / "in.txt" / "cache"))
    assert main(["embed", str(tmp_path / "in.txt"), "--model", str(EMBEDDER), "--dtype", "int8"]) == 0
    out, err = capfd.readouterr()
    assert "embedding" in out and "cache" not in err
