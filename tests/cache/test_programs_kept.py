"""Compiled programs, kept between processes."""

import dataclasses
import errno
import os
import shutil
import stat
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from jax.experimental.compilation_cache.compilation_cache import reset_cache

import jaxformers as jf
from jaxformers.cache import fingerprints
from jaxformers.cache.private_files import read_private, write_private
from jaxformers.decoding.step import step
from jaxformers.models import model as model_module
from jaxformers.programs import store
from jaxformers.programs.program import OpenProgram, Program
from tests import tiny
from tests.cache.damage import flip, replace_folder_by_file, truncate
from tests.compiles import compiled_programs

EMBEDDER = Path(__file__).parents[1] / "fixtures" / "saved-v1" / "float32"
THREE = np.float32(3)


@Program
def scaled(x, *, by=2):
    return x * by


@pytest.fixture(autouse=True)
def without_jaxs_cache(cache, monkeypatch):
    """Ours would give way to the one that the tests use."""
    own = jax.config.jax_compilation_cache_dir
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    jax.config.update("jax_compilation_cache_dir", None)
    reset_cache()
    forget()
    yield
    jax.config.update("jax_compilation_cache_dir", own)
    reset_cache()


def forget():
    """As a new process has."""
    for program in (scaled, model_module._compiled, step):
        program._new_slot.clear_cache()
        program.jitted.clear_cache()


def is_a_hit(x=THREE, by=2):
    forget()
    with warnings.catch_warnings(action="error"), compiled_programs() as compiled:
        assert np.array_equal(scaled(x, by=by), x * by)
    return not compiled


def the_file(cache):
    (file,) = cache.folder.iterdir()
    return file


def test_a_program_is_kept_in_private_and_no_setting_of_jax_changes(cache):
    before = dict(jax.config.values)
    assert [is_a_hit(), is_a_hit()] == [False, True]
    assert dict(jax.config.values) == before
    assert [stat.S_IMODE(path.stat().st_mode) for path in (cache.folder, the_file(cache))] == [0o700, 0o600]


def test_other_arguments_get_another_program():
    is_a_hit()
    assert not any([is_a_hit(by=5), is_a_hit(np.ones(2, np.float32)), is_a_hit(np.int32(3))])
    assert is_a_hit() and is_a_hit(by=5)


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.setattr(fingerprints, "processor", lambda: ("another",)),
        lambda patch: patch.setattr(store, "thread_count", lambda: 999),
        lambda patch: patch.setattr(store, "_PACKAGE", "other code or kernels"),
        lambda patch: patch.setattr(store.jaxlib, "__version__", "0.1"),
        lambda patch: patch.setattr(store, "why_unavailable", lambda: "another build"),
        lambda patch: patch.setenv("XLA_FLAGS", "--xla_cpu_max_isa=AVX2"),
    ],
    ids=["cpu", "threads", "package", "jaxlib", "kernels", "flags"],
)
def test_another_machine_or_version_has_programs_of_its_own(change):
    is_a_hit()
    with pytest.MonkeyPatch.context() as patch:
        change(patch)
        assert [is_a_hit(), is_a_hit()] == [False, True]
    assert is_a_hit()


def test_a_setting_of_jax_gives_another_program_within_a_process_too():
    is_a_hit()
    with jax.default_matmul_precision("bfloat16"), compiled_programs() as compiled:
        scaled(THREE, by=2)
    assert len(compiled) == 1


def empty(path):
    path.write_bytes(b"")


def replace_by_another_program(path):
    path.unlink()
    is_a_hit(by=5)
    next(path.parent.iterdir()).rename(path)


def replace_by_another_versions_format(path):
    write_private(path, b"whole, but nothing that this JAX reads")


def let_others_write(path):
    path.chmod(0o666)


def replace_by_a_link(path):
    path.symlink_to(path.rename(path.parents[1] / "elsewhere"))


@pytest.mark.parametrize(
    "damage",
    [
        flip,
        truncate,
        empty,
        replace_by_another_program,
        replace_by_another_versions_format,
        let_others_write,
        replace_by_a_link,
    ],
)
def test_a_damaged_or_foreign_file_is_quietly_made_again(cache, damage):
    is_a_hit()
    damage(the_file(cache))
    assert [is_a_hit(), is_a_hit()] == [False, True]


def test_another_users_file_is_not_run(monkeypatch):
    is_a_hit()
    monkeypatch.setattr(os, "getuid", lambda own=os.getuid(): own + 1)  # noqa: B008
    assert not is_a_hit()


@pytest.mark.parametrize("loss", [replace_folder_by_file, lambda path: shutil.rmtree(path.parent)])
def test_a_program_runs_when_the_folder_has_gone(cache, loss):
    is_a_hit()
    loss(the_file(cache))
    assert not is_a_hit()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_loses_nothing_and_leaves_nothing(cache, monkeypatch):
    is_a_hit()
    kept = the_file(cache)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fdopen", lambda descriptor, mode: os.close(descriptor) or Path("/dev/full").open(mode))  # noqa: SIM115
        assert [is_a_hit(by=5), is_a_hit(by=5), is_a_hit()] == [False, False, True]
    assert the_file(cache) == kept


def test_a_read_only_folder_is_read(cache, monkeypatch):
    def refuse(*given, **named):
        raise OSError(errno.EROFS, "Read-only file system")

    is_a_hit()
    for name in ("mkdir", "open", "utime", "unlink"):  # Permissions would not stop root.
        monkeypatch.setattr(os, name, refuse)
    assert [is_a_hit(), is_a_hit(by=5), is_a_hit(by=5)] == [True, False, False]


def test_a_reader_beside_two_writers_sees_whole_files(tmp_path):
    path, contents = tmp_path / "file", [bytes([number]) * 200_000 * number for number in (1, 2)]
    write_private(path, contents[0])
    with ThreadPoolExecutor(2) as writers:
        writing = [writers.submit(write_private, path, content) for content in contents * 50]
        seen = {read_private(path) for _ in range(200)}
    assert seen - {None} <= set(contents) and not any(one.exception() for one in writing)
    assert read_private(path) in contents and list(tmp_path.iterdir()) == [path]


def test_the_programs_used_longest_ago_make_room(cache, monkeypatch):
    is_a_hit()
    monkeypatch.setenv("JAXFORMERS_CACHE_MB", str(2.5 * cache.size() / 1e6))
    for by, is_kept in ((3, False), (2, True), (5, False), (2, True), (3, False)):
        time.sleep(0.02)  # A file's time is coarse.
        assert is_a_hit(by=by) == is_kept


def test_nothing_is_kept_once_the_packages_files_have_changed(cache, monkeypatch):
    monkeypatch.setattr(fingerprints, "package_times", list)
    assert not is_a_hit() and cache.size() == 0


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("jax_compilation_cache_dir", "own"),
        ("jax_enable_compilation_cache", False),
        ("jax_compilation_cache_max_size", 0),
    ],
)
def test_a_users_own_jax_settings_win(cache, setting, value, tmp_path):
    before = jax.config.values[setting]
    jax.config.update(setting, str(tmp_path / value) if value == "own" else value)
    try:
        is_a_hit()
    finally:
        jax.config.update(setting, before)
    assert cache.size() == 0


def test_a_program_off_the_first_device_stays_there_and_is_not_kept(cache):
    second = jax.devices()[1]
    assert scaled(jax.device_put(THREE, second)).devices() == {second}
    with jax.default_device(second):
        assert scaled(THREE).devices() == {second}
    assert cache.size() == 0


def test_the_same_shapes_with_another_config_value_get_another_program(checkpoint):
    folder, ids = checkpoint("gpt2").folder, [[1, 2, 3]]
    for config in ({}, {"layer_norm_epsilon": 0.5}, {"activation_function": "relu"}) * 2:
        forget()
        model = jf.load(folder, config=config)
        tiny.assert_close(model(ids).logits, jax.jit(lambda model: model(ids).logits)(model), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "dtype"), [("llama", "int4"), ("t5", "bfloat16"), ("modernbert", "float16")])
def test_every_type_and_an_adapter_are_kept(checkpoint, family, dtype):
    model = jf.training.add_lora(jf.load(checkpoint(family).folder, dtype=dtype), key=jax.random.key(0))
    more = {"decoder_input_ids": [[0]]} if family == "t5" else {}
    first = model([[1, 2, 3]], **more).logits
    forget()
    with compiled_programs() as compiled:
        assert np.array_equal(model([[1, 2, 3]], **more).logits, first) and not compiled


def test_a_users_own_module_is_never_kept(cache):
    class Head(nnx.Module):
        def __call__(self, features, context):
            return {"logits": features.hidden}

    model = jf.load(EMBEDDER)
    model.head = Head()
    assert model([[1, 2]]).logits is not None and cache.size() == 0
    assert store.file_for(dataclasses.replace) is None and store.file_for(model.config) is not None


def test_an_edited_replacement_is_never_served_from_the_cache(checkpoint):
    generator = jf.Generator(checkpoint("gpt2").folder)
    scores = []
    for factor in (1.0, -1.0):
        forget()
        replace = {"blocks.0.output": lambda x, factor=factor: x * factor}
        scores.append(generator.generate([1, 2, 3], max_new_tokens=1, replace=replace).score)
    assert scores[0] == pytest.approx(generator.generate([1, 2, 3], max_new_tokens=1).score, abs=1e-5) != scores[1]


def test_a_program_with_a_users_code_is_found_by_what_that_code_does():
    def result_and_miss(function):
        with compiled_programs() as compiled:
            return jax.tree.map(float, OpenProgram(function)(THREE, THREE + 1)), bool(compiled)

    assert result_and_miss(lambda a, b: {"x": a * 2}) == ({"x": 6}, True)
    assert result_and_miss(lambda a, b: {"x": a * 2}) == ({"x": 6}, False)
    assert result_and_miss(lambda a, b: {"x": b * 2}) == ({"x": 8}, True)
    assert result_and_miss(lambda a, b: {"x": a * 5}) == ({"x": 15}, True)
    assert result_and_miss(lambda a, b: [a * 2])[0] == [6]
    for seen in ([], []):
        result_and_miss(lambda a, b, seen=seen: jax.debug.callback(seen.append, a) or b)
        jax.effects_barrier()
        assert seen == [3]


@pytest.mark.slow
def test_two_processes_fill_the_cache_at_once_and_a_third_finds_their_programs(checkpoint):
    code = f"""
import sys, jax, jaxformers as jf
compiled = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, seconds, fun_name=None: event.endswith("backend_compile_duration") and compiled.append(fun_name)
)
print(jf.Embedder({str(EMBEDDER)!r}).embed("the cat").tolist())
generator = jf.Generator({str(checkpoint("llama").folder)!r})
print(generator.generate([1, 2, 3], max_new_tokens=5, do_sample=True, seed=0))
print(jf.inspection.probe(generator.model, [1, 2, 3], capture="attention.weights")[0].logits.tolist())
print(jf.training.fit(generator.model, {{"text": [[1, 2, 3]] * 2}}, batch_size=1, progress=False).losses)
print(*set(compiled) & {{f"jit({{name}})" for name in ("_embed", "step", "decode", "sample_step", "_stage", "run")}})
"""

    def start(_=None):
        ran = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
        assert (ran.returncode, ran.stderr) == (0, "")
        *results, compiled = ran.stdout.splitlines()
        return results, compiled.split()

    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(start, range(2))
    third = start()
    assert first[0] == second[0] == third[0]
    assert len({*first[1], *second[1]}) == 6 and not third[1]
