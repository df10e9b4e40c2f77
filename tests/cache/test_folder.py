"""The cache folder itself."""

import os
from pathlib import Path

from jaxformers.cache.folder import Cache, check, user_cache
from jaxformers.cli import main

EMBEDDER = Path(__file__).parents[1] / "fixtures" / "saved-v1" / "float32"


def write(folder, size, file="data"):
    folder.mkdir(parents=True)
    (folder / file).write_bytes(bytes(size))
    return folder


def test_the_entries_used_longest_ago_go_first_and_nothing_else_does(tmp_path):
    cache = Cache(tmp_path, 2500)
    entries = [write(cache.entry("int4"), 1000), cache.entry("program", 1), cache.entry("program", 2)]
    for program in entries[1:]:
        program.write_bytes(bytes(1000))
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


def test_a_command_runs_without_a_usable_folder(tmp_path, monkeypatch, capfd):
    (tmp_path / "in.txt").write_text("the cat")
    monkeypatch.setenv("JAXFORMERS_CACHE", str(tmp_path / "in.txt" / "cache"))
    assert main(["embed", str(tmp_path / "in.txt"), "--model", str(EMBEDDER), "--dtype", "int8"]) == 0
    out, err = capfd.readouterr()
    assert "embedding" in out and "cache" not in err
