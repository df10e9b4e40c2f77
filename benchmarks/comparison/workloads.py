"""What is measured. A workload is one call, with the same arguments for every engine."""

from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import partial
from typing import Any

from benchmarks.comparison import checks
from benchmarks.corpus import Corpus, tokenizer
from benchmarks.engines import ENGINES, OURS, REFERENCE

BERT = "google-bert/bert-base-uncased"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MPNET = "sentence-transformers/all-mpnet-base-v2"
MODERNBERT = "answerdotai/ModernBERT-base"
GPT2 = "openai-community/gpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
T5 = "google-t5/t5-small"
RAGGED = [21, 9, 64, 33, 128, 14, 47, 26, 12, 90, 18, 38, 7, 55, 29, 16]

Inputs = Callable[[Corpus], dict[str, Any]]


@dataclass(frozen=True)
class Workload:
    name: str
    inputs: Inputs
    model: str
    task: str  # the class that runs it in each engine's module
    method: str
    check: Callable[[checks.Comparison], checks.Verdict]
    rounds: int = 2  # few where calls are long; with 0, the answer is checked and not timed
    rate: tuple[int, str] | None = None  # how many of what a call makes; without it, time is shown
    share_of: str | None = None  # for jaxformers alone, as a share of that workload's speed
    prompt_alone: str | None = None  # the workload that stops at this one's first token
    engines: tuple[str, ...] = tuple(ENGINES)  # those that are set up for its model


def sentences(lengths: list[int], pad_to: int | None = None, model: str = BERT) -> Inputs:
    """Rows for an encoder. With `pad_to`, an engine that takes a mask gets one rectangle of that width."""

    def inputs(corpus: Corpus) -> dict[str, Any]:
        first, last = tokenizer(model).encode("")
        rows = corpus.rows(model, [length - 2 for length in lengths])
        return {"rows": [[first, *row, last] for row in rows], "pad_to": pad_to}

    return inputs


def paragraph_ids(corpus: Corpus) -> dict[str, Any]:
    return {"rows": [tokenizer(BERT).encode(text)[:512] for text in corpus.paragraphs(100)]}


def prompts(batch: int = 1, length: int = 32, new: int = 64, model: str = GPT2, **options: Any) -> Inputs:
    return lambda corpus: {"prompts": corpus.rows(model, [length] * batch), "new": new, **options}


def to_translate(corpus: Corpus, beams: int) -> dict[str, Any]:
    """Sentences of 5 to 40 words, from past a book's first pages."""
    chosen = [text for text in corpus.sentences(700)[100:] if 5 <= len(text.split()) <= 40][:200]
    sources = [tokenizer(T5).encode(f"translate English to German: {text}") for text in chosen]
    return {"sources": sources, "most": 120, "beams": beams}


def windows(corpus: Corpus, model: str = GPT2, count: int = 20_000) -> dict[str, Any]:
    ids = corpus.tokens(model, count)
    return {"rows": [ids[start : start + 512] for start in range(0, len(ids), 512)]}


bert = partial(Workload, model=BERT, task="Encoder", method="encode", check=checks.vectors, rounds=4)
minilm = partial(Workload, model=MINILM, task="Embedder", method="embed", check=checks.vectors)
mpnet = partial(minilm, model=MPNET, engines=(OURS, REFERENCE, "openvino"))
modernbert = partial(bert, model=MODERNBERT, check=checks.scaled_vectors, engines=(OURS, REFERENCE))
gpt2 = partial(Workload, model=GPT2, task="Generator", method="generate", check=checks.tokens)
smollm2 = partial(gpt2, model=SMOLLM2)
scoring = {
    "method": "score",
    "check": checks.perplexity,
    "rounds": 0,
    "engines": tuple(name for name in ENGINES if name != "openvino"),  # Its graph gives only the last logits.
}
t5 = partial(Workload, model=T5, task="Translator", method="translate", check=checks.translations, rounds=3)
variant = partial(gpt2, rounds=3, rate=(64, "tokens"), share_of="gpt2/batch-1")

# Neighbours with the same model and task share their workers.
_ALL = [
    bert("bert/16x50-half-masked", sentences([25] * 16, pad_to=50)),
    # The same tokens, for a caller who trims the masked columns before calling a peer.
    bert("bert/16x25", sentences([25] * 16)),
    bert("bert/1x16", sentences([16])),
    bert("bert/1x128", sentences([128])),
    bert("bert/8x128", sentences([128] * 8)),
    bert("bert/1x512", sentences([512])),
    bert("bert/ragged", sentences(RAGGED)),
    bert("accuracy/bert-cosine", paragraph_ids, rounds=0),
    minilm("minilm/1000-paragraphs", lambda c: {"texts": c.paragraphs(1000)}, rate=(1000, "texts")),
    minilm("accuracy/minilm-sts", lambda c: {"texts": c.pair_texts}, check=checks.spearman, rounds=0),
    mpnet("mpnet/300-paragraphs", lambda c: {"texts": c.paragraphs(300)}, rate=(300, "texts")),
    mpnet("accuracy/mpnet-sts", lambda c: {"texts": c.pair_texts}, check=checks.spearman, rounds=0),
    modernbert("modernbert/1x2048", sentences([2048], model=MODERNBERT)),
    gpt2("gpt2/batch-1", prompts(), rounds=3, rate=(64, "tokens"), prompt_alone="gpt2/first-token"),
    gpt2("gpt2/batch-8", prompts(batch=8), rate=(8 * 64, "tokens")),
    gpt2("gpt2/4-beams", prompts(beams=4), rate=(64, "tokens")),
    gpt2("gpt2/first-token", prompts(new=1), rounds=3),
    gpt2("gpt2/first-token-512", prompts(length=512, new=1), rounds=3),
    variant("gpt2/top-p", prompts(top_p=0.9, top_k=50), method="sample", check=checks.lengths),
    variant("gpt2/top-p-no-top-k", prompts(top_p=0.9, top_k=0), method="sample", check=checks.lengths),
    variant("gpt2/stream", prompts(), method="stream", check=checks.text),
    variant("gpt2/window-end", prompts(length=950), prompt_alone="gpt2/first-token-950"),
    gpt2("gpt2/first-token-950", prompts(length=950, new=1), rounds=3),
    gpt2("accuracy/gpt2-perplexity", windows, **scoring),
    smollm2("smollm2/batch-1", prompts(model=SMOLLM2), rounds=3, rate=(64, "tokens")),
    smollm2("smollm2/batch-8", prompts(batch=8, model=SMOLLM2), rate=(8 * 64, "tokens")),
    smollm2("smollm2/first-token-512", prompts(length=512, new=1, model=SMOLLM2), rounds=3),
    smollm2("smollm2/first-token-4000", prompts(length=4000, new=1, model=SMOLLM2), engines=(OURS, "llama.cpp")),
    smollm2(
        "smollm2/context-4000",
        prompts(length=4000, model=SMOLLM2),
        method="decode",
        rounds=3,
        rate=(64, "tokens"),
        engines=(OURS, "llama.cpp"),
    ),
    smollm2("accuracy/smollm2-perplexity", partial(windows, model=SMOLLM2, count=10_240), **scoring),
    t5("t5/200-sentences", partial(to_translate, beams=1), rate=(200, "texts")),
    t5("t5/200-sentences-4-beams", partial(to_translate, beams=4), rate=(200, "texts")),
    Workload(
        "classify/300-sentences",
        lambda c: {"texts": c.sentences(300)},
        model="distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        task="Classifier",
        method="classify",
        check=checks.labels,
        rate=(300, "texts"),
    ),
    Workload(
        "rerank/300-paragraphs",
        lambda c: {"query": "What did they say about the war?", "documents": c.paragraphs(300)},
        model="cross-encoder/ms-marco-MiniLM-L6-v2",
        task="Reranker",
        method="rerank",
        check=checks.ranking,
        rate=(300, "texts"),
    ),
]
WORKLOADS = {workload.name: workload for workload in _ALL}
# Names for several patterns at once: the headline rows, and the figures that the chart sets against them.
SETS = {
    "encoders": ["bert/16x50-*", "bert/[18]x*", "bert/ragged", "minilm"],
    "decoders": ["gpt2/batch-*", "gpt2/first-token-512", "smollm2"],
    "chart": ["accuracy/bert-cosine", "accuracy/gpt2-perplexity"],
}
SETS["table"] = [*SETS["encoders"], "mpnet", *SETS["decoders"], "gpt2/4-beams", "t5/200-sentences"]


def select(patterns: list[str], *, has_sts: bool) -> list[Workload]:
    """The workloads that match, with those their figures are relative to; by default, all timed ones."""
    names = set() if patterns else {workload.name for workload in _ALL if workload.rounds}
    need_sts = {name for name in WORKLOADS if name.endswith("-sts")}
    if has_sts and not patterns:
        names |= need_sts
    for pattern in (member for name in patterns for member in SETS.get(name, [name])):
        matches = {name for name in WORKLOADS if fnmatch(name, pattern) or fnmatch(name, f"{pattern}/*")}
        if not has_sts:
            matches -= need_sts
        if not matches:
            raise ValueError(f"{pattern!r} matches no workload, or one that needs --sts: see --help")
        names |= matches
    for workload in _ALL:
        if workload.name in names and workload.share_of:
            names.add(workload.share_of)
            if workload.prompt_alone:
                names |= {workload.prompt_alone, WORKLOADS[workload.share_of].prompt_alone}
    return [workload for workload in _ALL if workload.name in names]
