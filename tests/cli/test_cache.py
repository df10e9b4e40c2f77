"""The commands' cache: the folder itself, compiled programs, and calibrated models."""

import errno
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxformers as jf
from jaxformers.cli import cached_int8, fingerprints, main
from jaxformers.cli.cache import Cache, entry_name, user_cache
from jaxformers.cli.cached_programs import cached_programs
from jaxformers.quantization import quantize

EMBEDDER = Path(__file__).parents[1] / "fixtures" / "saved-v1" / "float32"
NAMES = [entry_name("program", number) for number in range(4)]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXFORMERS_CACHE", str(tmp_path / "cache"))
    return user_cache()


def add(cache, name, content=b"x" * 1000):
    cache.add(name, len(content), lambda draft: (draft / "data").write_bytes(content))


def flip(path):
    content = bytearray(path.read_bytes())
    content[-9] ^= 0x40
    path.write_bytes(content)


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def replace_folder_by_file(path):
    shutil.rmtree(path.parent)
    path.parent.touch()


@pytest.mark.parametrize("file", ["data", "checksum"])
@pytest.mark.parametrize("damage", [flip, truncate, Path.unlink, replace_folder_by_file])
def test_a_damaged_entry_is_a_miss_and_can_be_mended(cache, damage, file):
    add(cache, NAMES[0])
    damage(cache.find(NAMES[0]) / file)
    assert cache.find(NAMES[0]) is None
    add(cache, NAMES[0])
    assert (cache.find(NAMES[0]) / "data").read_bytes() == b"x" * 1000


def test_the_entries_used_longest_ago_go_first_and_nothing_else_does(tmp_path):
    cache = Cache(tmp_path, 3500)
    others = ["thesis", f".{NAMES[0]}.0b.partial"]
    for name in [*others, f".{NAMES[0]}.0a.partial"]:
        (tmp_path / name).mkdir()
        (tmp_path / name / "data").write_bytes(bytes(5000))
    for age, name in enumerate(["thesis", f".{NAMES[0]}.0a.partial", *NAMES[:3]]):
        if name in NAMES:
            add(cache, name)
        os.utime(tmp_path / name, (age, age))
    assert cache.find(NAMES[0])
    add(cache, NAMES[3])
    add(cache, NAMES[1], bytes(4000))
    assert {path.name for path in tmp_path.iterdir()} == {*others, NAMES[0], NAMES[2], NAMES[3]}


def test_a_full_disk_leaves_nothing_behind(cache):
    def write(draft):
        (draft / "data").write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    cache.add(NAMES[0], 8, write)
    assert list(cache.folder.iterdir()) == []


def test_processes_that_add_and_evict_at_once_never_read_a_wrong_entry(tmp_path):
    code = f"""
import pathlib, random, sys
from jaxformers.cli.cache import Cache
cache, hits = Cache(pathlib.Path({str(tmp_path)!r}), 200_000), 0
print(flush=True), sys.stdin.read()
for name in random.Random(sys.argv[1]).choices({NAMES}, k=150):
    if entry := cache.find(name):
        try:
            assert (entry / "data").read_text() == name * 1000
            hits += 1
        except FileNotFoundError:
            pass
    else:
        cache.add(name, 72_000, lambda draft: (draft / "data").write_text(name * 1000))
assert hits
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    processes = [subprocess.Popen([sys.executable, "-c", code, seed], **pipes) for seed in "abc"]
    for process in processes:
        process.stdout.readline()
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(subprocess.Popen.communicate, processes))
    assert [process.returncode for process in processes] == [0, 0, 0]
    assert Cache(tmp_path, 0).size() <= 200_000


def test_the_environment_moves_bounds_or_turns_off_the_cache(cache, monkeypatch, capfd):
    add(cache, NAMES[0], bytes(300_000))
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
        with cached_programs(cache):
            assert jax.jit(lambda x: x * 2)(np.float32(3)) == 6
    finally:
        jax.monitoring.unregister_event_listener(listen)
    return "/jax/compilation_cache/cache_hits" in events


def test_a_program_is_kept_for_this_cpu_only(cache, monkeypatch):
    assert [is_a_hit(cache), is_a_hit(cache)] == [False, True]
    monkeypatch.setattr(fingerprints, "processor", lambda: ("another",))
    assert not is_a_hit(cache)


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("jax_compilation_cache_dir", "own"),
        ("jax_enable_compilation_cache", False),
        ("jax_compilation_cache_max_size", 0),
        ("jax_persistent_cache_min_compile_time_secs", 1000.0),
    ],
)
def test_a_users_own_jax_settings_win(cache, setting, value, monkeypatch):
    monkeypatch.setenv(setting.upper(), str(value))
    before = jax.config.values[setting]
    jax.config.update(setting, value)
    try:
        with cached_programs(cache):
            assert jax.config.values[setting] == value
            if value != "own":  # JAX would go on using that folder in later tests.
                jax.jit(lambda x: x * 2)(np.float32(3))
    finally:
        jax.config.update(setting, before)
    assert cache.size() == 0


def test_a_later_process_compiles_nothing_and_mends_what_is_damaged(cache):
    def embed():
        command = [sys.executable, "-m", "jaxformers", "embed", "-", "--model", EMBEDDER]
        ran = subprocess.run(command, input=b"the cat", capture_output=True, check=True)
        return ran.stdout, ran.stderr, {path: path.stat().st_mtime_ns for path in cache.folder.glob("*/program")}

    first, _, before = embed()
    damaged = min(before, key=lambda path: path.stat().st_size)
    flip(damaged)
    before[damaged] = damaged.stat().st_mtime_ns
    second, errors, after = embed()
    assert (second, errors) == (first, b"") and cache.find(damaged.parent.name)
    assert [path for path in after if after[path] != before.get(path)] == [damaged]


def test_a_command_runs_without_a_usable_folder_and_puts_settings_back(tmp_path, monkeypatch, capfd):
    (tmp_path / "in.txt").write_text("the cat")
    monkeypatch.setenv("JAXFORMERS_CACHE", str(tmp_path / "in.txt" / "cache"))
    before = dict(jax.config.values)
    assert main(["embed", str(tmp_path / "in.txt"), "--model", str(EMBEDDER), "--dtype", "int8"]) == 0
    out, err = capfd.readouterr()
    assert "embedding" in out and "cache" not in err and dict(jax.config.values) == before


def test_the_library_changes_no_jax_setting_and_keeps_nothing(cache):
    code = f"""
import jax
before = dict(jax.config.values)
import jaxformers as jf, jaxformers.cli
for name in jf.__all__:
    getattr(jf, name)
jf.Embedder({str(EMBEDDER)!r}).embed("the cat")
changed = {{name for name, value in before.items() if jax.config.values[name] != value}}
assert not changed, changed
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    assert not cache.folder.exists()


@pytest.fixture
def source(tmp_path):
    return shutil.copytree(EMBEDDER, tmp_path / "model")


@pytest.fixture
def calibrates(cache, source, monkeypatch):
    """Whether opening the model in int8 now calibrates. Either way, the weights must be the library's."""
    calls, real = [], quantize.measure
    monkeypatch.setattr(quantize, "measure", lambda *arguments: calls.append(1) or real(*arguments))

    def calibrates():
        expected = jf.Embedder(source, dtype="int8")
        calls.clear()
        found = cached_int8.int8_runner(jf.Embedder, str(source), cache)
        assert np.array_equal(found.embed("the cat"), expected.embed("the cat"))
        return bool(calls)

    return calibrates


def test_a_model_is_calibrated_once_and_again_if_its_entry_is_damaged(cache, source, calibrates):
    assert calibrates()
    (source / "vectors.npy").touch()
    assert not calibrates()
    for damage in (flip, truncate):
        damage(*cache.folder.glob("int8-*/weights.safetensors"))
        assert [calibrates(), calibrates()] == [True, False]


@pytest.mark.parametrize("file", ["weights.safetensors", "jaxformers.json", "tokenizer.json", "tokenizer_config.json"])
def test_a_rewritten_file_is_noticed_even_with_its_old_size_and_date(source, calibrates, file):
    calibrates()
    status = (source / file).stat()
    (source / file).write_bytes((source / file).read_bytes())
    os.utime(source / file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert calibrates()


@pytest.mark.parametrize("changed", ["package", "processor"])
def test_another_jaxformers_or_cpu_calibrates_again(calibrates, changed, monkeypatch):
    calibrates()
    monkeypatch.setattr(fingerprints, changed, lambda: "another")
    assert calibrates()


@pytest.mark.parametrize("file", ["__init__.py", "quantization/calibration.txt"])
def test_the_version_and_calibration_text_are_part_of_the_fingerprint(file, tmp_path, monkeypatch):
    path = tmp_path / file
    path.parent.mkdir(exist_ok=True)
    shutil.copy(Path(jf.__file__).parent / file, path)
    monkeypatch.setattr(jf, "__file__", str(tmp_path / "__init__.py"))
    before = fingerprints.package.__wrapped__()
    flip(path)
    assert fingerprints.package.__wrapped__() != before


def test_an_entry_evicted_while_it_is_opened_is_a_miss(calibrates, monkeypatch):
    calibrates()
    find = Cache.find
    monkeypatch.setattr(Cache, "find", lambda *arguments: (entry := find(*arguments), shutil.rmtree(entry))[0])
    assert calibrates()


def test_a_kept_model_does_not_hide_which_checkpoint_is_unfit(cache, source):
    cached_int8.int8_runner(jf.Embedder, str(source), cache)
    with pytest.raises(ValueError, match="model has the 'embedding' head") as raised:
        cached_int8.int8_runner(jf.Generator, str(source), cache)
    assert str(source) in str(raised.value)
