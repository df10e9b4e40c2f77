"""One tiny row of each benchmark, so that none is found broken on the day that it is needed. No time is judged."""

import contextlib
import dataclasses
import importlib
import io
import itertools
import multiprocessing
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import uvloop

import jaxformers as jf
from benchmarks import __main__ as comparison
from benchmarks import cache
from benchmarks.comparison import ceilings, driver, worker, workloads
from benchmarks.corpus import Corpus
from benchmarks.serving import cases, chatting, embedding, servers
from benchmarks.serving import soak as serving_soak
from benchmarks.word_errors import word_error_rate
from tests import tiny_media
from tests.resources import BERT, needs_pytorch, on_hub
from tests.serving.servers import serving
from tests.tiny_media import write_audio

ROOT = Path(__file__).parents[1]
EMBEDDER = str(ROOT / "tests/fixtures/saved-v1/float32")

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


class Here:
    """Stands for a worker, a pool or a process. Starting one would take far longer than its tiny work."""

    exitcode = 0

    def __init__(self, *given, target=None, args=(), **named):
        self._server, self.start = worker.Server(), lambda: target(*args)
        self.close = self.join = lambda: None

    def ask(self, request, *arguments):
        return getattr(self._server, request)(*arguments)

    def apply(self, function, arguments):
        return function(*arguments)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        pass


@pytest.fixture
def load(monkeypatch, tmp_path):
    """`load(name, CONSTANT=value)` gives a benchmark's module, which then starts no processes."""
    monkeypatch.setattr(cache, "FOLDER", tmp_path / "cache")
    monkeypatch.setattr(multiprocessing, "get_context", lambda method: SimpleNamespace(Pool=Here, Process=Here))
    monkeypatch.setattr(sys, "path", list(sys.path))
    if torch := sys.modules.get("torch"):
        monkeypatch.setattr(torch, "set_num_threads", lambda count: None)

    def changed(name, **constants):
        module = importlib.import_module(f"benchmarks.{name}")
        for constant, value in (constants | ({"Worker": Here} if hasattr(module, "Worker") else {})).items():
            monkeypatch.setattr(module, constant, value)
        return module

    return changed


@pytest.fixture
def printed(monkeypatch, capfd):
    """`printed(module, *arguments)` gives what its command prints."""

    def run(module, *arguments):
        monkeypatch.setattr(sys, "argv", ["benchmark", *map(str, arguments)])
        module.main()
        return capfd.readouterr().out

    return run


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "corpus.txt"
    path.write_text("The cat sat on a mat.\n\n" * 1000)
    return path


@pytest.fixture
def llama(checkpoint):
    return str(checkpoint("llama", max_position_embeddings=256).folder)


@needs_pytorch
def test_the_comparison_with_its_workers(checkpoint, monkeypatch, printed):
    model = str(checkpoint("bert", None).folder)
    row = dataclasses.replace(
        workloads.WORKLOADS["bert/1x16"], model=model, inputs=workloads.sentences([16], model=model)
    )
    monkeypatch.setattr(comparison, "select", lambda *given, **named: [row])
    monkeypatch.setattr(ceilings, "MEMORY_BYTES", 2**20)
    table = printed(comparison, "--engines", "jaxformers,pytorch", "--dtypes", "float32", "--rounds", 1)
    assert "| bert/1x16 |" in table and "wrong" not in table


@needs_pytorch
@pytest.mark.parametrize(
    ("name", "model", "inputs"),
    [
        ("minilm/1000-paragraphs", ("bert", None), {"texts": ["the cat", "a"]}),
        ("gpt2/stream", ("gpt2",), {"prompts": [[5, 6]], "new": 2}),
        ("t5/200-sentences", ("t5",), {"sources": [[5, 1]], "most": 2, "beams": 1}),
        ("classify/300-sentences", ("bert", "sequence-classification"), {"texts": ["the cat", "a"]}),
    ],
)
def test_each_task_of_the_comparison(checkpoint, load, tmp_path, name, model, inputs):
    folder = checkpoint(*model).folder
    if name.startswith("minilm"):
        embedder, folder = jf.Embedder(folder, pooling="mean"), tmp_path / "embedder"
        jf.export(embedder.model, folder, tokenizer=embedder.tokenizer)
    row = dataclasses.replace(workloads.WORKLOADS[name], model=str(folder), inputs=lambda corpus: inputs, rounds=0)
    (result,) = load("comparison.driver").measure([row], driver.Run("", ["jaxformers"], ["float32"], 1, Corpus()))
    assert result.verdicts[name].passed and not result.failures


def test_regression(checkpoint, load, printed):
    model = str(checkpoint("bert", None).folder)
    row = dataclasses.replace(
        workloads.WORKLOADS["bert/1x16"], model=model, inputs=workloads.sentences([16], model=model)
    )
    module = load("measures.regression", select=lambda *given, **named: [row])
    assert "| 0.0e+00 |" in printed(module, ROOT, "--dtypes", "float32", "--seconds", 0)


@needs_pytorch
def test_ctrl(checkpoint, load, printed, text):
    folder = checkpoint("ctrl", n_positions=128).folder
    table = printed(load("measures.ctrl", RUNS=2), folder, text, "--model", folder)
    assert "| int8 |" in table and "8 sentences" in table


@needs_pytorch
def test_divergence(load, printed, llama):
    module = load("measures.divergence", GPT2=llama, SMOLLM2=llama, CONTENDERS={"exact": ("jaxformers", "float32")})
    assert "0.0000 | 100.0% |" in printed(module, "--tokens", 16)


@needs_pytorch
def test_encoder_decoders(checkpoint, load, printed, text):
    module = load("measures.encoder_decoders", sources_for=lambda name, corpus: ["the cat"])
    assert printed(module, text, checkpoint("t5").folder).count("1 of 1 have the same tokens") == 4


@needs_pytorch
def test_families(load, printed, llama, monkeypatch):
    module = load("measures.families", SMOLLM2=llama, NEW=2, PAIRS=[("4-of-32-experts", ("jaxformers", "dense"))])
    small = {"hidden_size": 32, "num_hidden_layers": 1, "vocab_size": 320, "moe_intermediate_size": 8}
    monkeypatch.setattr(module, "CONFIGS", {name: config | small for name, config in module.CONFIGS.items()})
    assert "| 4-of-32-experts | dense |" in printed(module, "--rounds", 1)


@needs_pytorch
def test_media(load, printed, tmp_path):
    (speech := tmp_path / "speech").mkdir()
    write_audio(speech / "a.wav", tiny_media.speech(2), "pcm_s16le")
    (speech / "transcripts.tsv").write_text("a.wav\tsome words\n")
    (images := tmp_path / "images").mkdir()
    tiny_media.photo().save(images / "a.png")
    models = {name.upper(): str(tiny_media.checkpoint(name).folder) for name in ("whisper", "vit")}
    engines = {"SPEECH_ENGINES": [("jaxformers", "int8")], "IMAGE_ENGINES": [("jaxformers", "float32")]}
    module = load("measures.media", **models, **engines, LONG=4, LONGEST=5, BEAMS=(1,))
    report = printed(module, "--speech", speech, "--images", images, "--rounds", 1)
    assert "| 2 s | 1 |" in report and "| 8 | jaxformers | float32 |" in report
    assert printed(module, "--speech", speech, "--memory").count(" MB") == 2


def test_word_errors():
    assert word_error_rate("Mr. Kay sat, sat on a hat!", "mister kay sat on the mat today") == 4 / 7


def test_kernels(load, printed):
    module = load("measures.kernels", LAYERS=1, ROUNDS=2)
    first = list(itertools.islice(module.cases(), 1))
    paged = list(itertools.islice(module.paged_cases(), 1))
    table = printed(load("measures.kernels", cases=lambda: first, paged_cases=lambda: paged))
    assert "| feed-forward, float32, 1 rows |" in table and "| paged attention" in table


@needs_pytorch
def test_language_models(load, printed, text, llama):
    module = load("measures.language_models", SMOLLM2=llama, PYTHIA=llama, NEW_TOKENS=2)
    assert "20 of 20 greedy batched" in printed(module, text, "--only", "parity")


@needs_pytorch
def test_long_rows(load, printed):
    module = load("measures.long_rows", LENGTH=16)
    rows = printed(load("measures.long_rows", IDS=module.IDS[:16])).splitlines()[-2:]
    assert all(float(row.split("|")[2]) < 1e-3 for row in rows)


@pytest.mark.hub
def test_memory(load, capfd):
    on_hub(BERT)
    exec(load("measures.memory").LOADING, {})
    assert "times its weights" in capfd.readouterr().out


@needs_pytorch
def test_modernbert(checkpoint, load, printed, text):
    module = load("measures.modernbert", MODERNBERT=str(checkpoint("modernbert").folder), LENGTHS=(16,))
    assert "| 1 of 1 |" in printed(module, text)


@needs_pytorch
def test_parity_table(checkpoint, load):
    row = load("measures.parity_table", DTYPES=("float32",)).row(str(checkpoint("gpt2").folder))
    assert float(row.split("|")[-2]) < 1e-4


def test_products(load, printed, monkeypatch):
    monkeypatch.setattr(ceilings, "MEMORY_BYTES", 2**20)
    monkeypatch.setattr(ceilings, "STEPS", 1000)
    assert "| int8 |" in printed(load("measures.products", LAYERS=1, ROWS=(1,), ROUNDS=2))


def test_speculation(load, printed, llama):
    module = load("measures.speculation")
    first = dict(list(module.cases(["A cat sleeps. " * 3]).items())[:1])
    flags = ["--model", llama, "--assistant", llama, "--dtype", "float32", "--tokens", 8, "--rounds", 1]
    assert printed(load("measures.speculation", cases=lambda passages: first), *flags).count("| True |") == 2


def test_constraints(checkpoint, load, printed):
    module = load("measures.constraints", SCHEMAS={"one": {"const": 1}})
    folder = checkpoint("llama", max_position_embeddings=128).folder
    report = printed(module, "--model", folder, "--dtype", "float32", "--samples", 2, "--tokens", 4, "--rounds", 1)
    assert "2 finished and 2 are valid" in report and "| 32 long strings |" in report


def test_startup(checkpoint, load, capfd, tmp_path):
    folder = str(checkpoint("gpt2", n_layer=4, n_head=8, n_positions=256).folder)
    module = load("measures.startup", TASKS={folder: "Generator"}, PROMPT="a", NEW_TOKENS=2, FLOOR="pass")
    jf.save(jf.load(folder), tmp_path / "saved", tokenizer=jf.load_tokenizer(folder))
    module.prepared = lambda python, engine, model: str(tmp_path / "saved")
    module.first_results(module.rows_for(folder, None)[1:], rounds=1)
    module.notebook({"tiny": folder}, rounds=1)
    printed = capfd.readouterr().out
    assert "| The command |" in printed and "| A call | tiny |" in printed


def test_tokenizing(checkpoint, load, text, capfd):
    module = load("measures.tokenizing")
    assert module.compare("GPT-2", str(checkpoint("gpt2").folder), module.REPEATS_CONTENDERS, text, runs=1)
    assert capfd.readouterr().out.count("| yes |") == 2


@needs_pytorch
@pytest.mark.parametrize("engine", ["jaxformers", "pytorch"])
def test_training(checkpoint, load, engine):
    module, data = load("measures.training", BATCH=2), {"text": ["the cat"] * 32, "label": [0, 1] * 16}
    assert module.ENGINES[engine](checkpoint("bert", "sequence-classification").folder, data, data)["accuracy, %"] == 50


def test_serving_embeddings_from_the_command(load, capfd):
    load("serving.embedding", MODEL=EMBEDDER, CLIENTS=2, SENTENCES=4, LONE_SENTENCES=1)
    embedding.measure(Corpus(), "float32", 1, with_peers=False)
    assert "| 2 clients |" in capfd.readouterr().out


@contextlib.contextmanager
def served(runner):
    with serving({"model": runner}, api_key=None) as http:
        yield servers.Server(http.base_url.port, SimpleNamespace(pid=os.getpid()), 0)


def test_serving_chats(load, llama, text):
    load("serving.chatting", MODEL=llama, CLIENTS=1, CHATS=1, MEAN_TOKENS=8)
    # Not capfd: uvicorn's start closes a log's stream if that is no longer standard error.
    with served(jf.Generator(llama)) as server, contextlib.redirect_stdout(io.StringIO()) as table:
        load("serving.servers", ours=lambda models, dtype: contextlib.nullcontext(server))
        chatting.measure(Corpus(text), "float32", 1, with_peers=False)
    assert "| 1 clients |" in table.getvalue()


def test_serving_long_prompts(load, llama, text):
    sizes = {"LONG_TOKENS": 20, "CHAT_TOKENS": 2, "STREAM_TOKENS": 8, "_HEAD_START_SECONDS": 0.2}
    module, generator = load("serving.long_prompts", MODEL=llama, **sizes), jf.Generator(llama)
    generator.warm_up()
    with served(generator) as server, contextlib.redirect_stdout(io.StringIO()) as lines:
        load("serving.servers", ours=lambda models, dtype: contextlib.nullcontext(server))
        module.measure(Corpus(text), "float32", 1, with_peers=False)
    assert "Its next turn starts in" in lines.getvalue()


def test_programs(load, printed, llama, text):
    module = load("measures.programs", SMOLLM2=llama, REQUESTS=4, LONGEST=20, _OPTIONS=[{"echo": True, "logprobs": 1}])
    assert "4 requests compiled" in printed(module, text)


def test_the_servers_soak():
    embedder = jf.Embedder(EMBEDDER)
    case = cases.Case("embed", cases.request("/v1/embeddings", {"input": "a"}), embedder.embed(["a"], normalize=True))

    async def flood(clients):
        await clients.flood(100, 0.1)
        await clients.send(case)

    with served(embedder) as server:
        uvloop.run(flood(clients := serving_soak.Load(server, [case])))
    assert set(clients.outcomes) == {("embed", "right")}


@needs_pytorch
def test_the_soak(checkpoint, load, tmp_path):
    embedder = jf.Embedder(checkpoint("bert", None).folder, pooling="mean")
    jf.export(embedder.model, tmp_path / "embedder", tokenizer=embedder.tokenizer)
    folders = (tmp_path / "embedder", checkpoint("bert", "sequence-classification").folder, checkpoint("gpt2").folder)
    models = dict(zip(("ENCODER", "CLASSIFIER", "DECODER"), map(str, folders), strict=True))
    calls, soak = load("soak.calls", **models), load("soak.__main__")
    call = next(one for one in calls.make_calls() if one.kind == "embed")
    runners, (expected,) = calls.Runners("float32"), load("soak.reference", **models).torch_answers([call])
    with soak.ThreadPoolExecutor(soak.THREADS) as threads:
        part = soak.run_part([soak.Job(call, "float32", runners, expected, runners.answer(call))], threads, 1, seed=0)
    assert part.calls and not part.faults
