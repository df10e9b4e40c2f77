"""The calls that the soak test mixes, and how each is made."""

import itertools
import random
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import jaxformers as jf
from benchmarks.corpus import Corpus

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
DECODER = "distilbert/distilgpt2"

_ONE, _FEW, _PROMPTS, _MANY = [6], [3, 17, 40, 9, 25], [2, 5, 7], [120, 200, 14, 77, 5, 150, 1]
# Each kind of call, with the lengths of its texts in tokens. A new mix of lengths costs a program in each dtype.
_MIXES: list[tuple[str, list[int], dict[str, Any]]] = [
    ("embed", _ONE, {}),
    ("embed", _FEW, {}),
    ("embed", _MANY, {}),
    ("encode", _FEW, {"pooling": None}),
    ("encode", _ONE, {"pooling": "mean"}),
    ("classify", _ONE, {}),
    ("classify", _FEW, {}),
    ("score", _PROMPTS, {}),
    ("score", _FEW, {}),
    ("greedy", _ONE, {"max_new_tokens": 12}),
    ("greedy", _PROMPTS, {"max_new_tokens": 8}),
    ("sample", _PROMPTS, {"max_new_tokens": 8, "do_sample": True, "top_p": 0.9}),
    ("beams", _ONE, {"max_new_tokens": 6, "num_beams": 3}),
    ("stream", _ONE, {"max_new_tokens": 12}),
    ("abandon", _ONE, {"max_new_tokens": 12}),
]
_CALLS_A_MIX = 3
_PIECES_READ = 2
_BAD_CALLS = {
    "an id past the vocabulary": lambda runners: runners.encoder.encode([[101, 102], [30522]]),
    "an empty row": lambda runners: runners.encoder.encode([[101], []]),
    "bytes": lambda runners: runners.embedder.embed(["a", b"b"]),
    "too few pairs": lambda runners: runners.classifier.classify(["a", "b"], ["c"]),
    "a prompt past the window": lambda runners: runners.generator.generate([13] * 1025),
    "a misspelt option": lambda runners: runners.generator.generate("a", max_tokens=1),
    "a negative id": lambda runners: runners.generator.score([[13, -1]]),
}


@dataclass(frozen=True)
class Call:
    kind: str
    texts: list[str]
    options: dict[str, Any] = field(default_factory=dict)


def make_calls() -> list[Call]:
    """The same calls every time. Their words are one token each, so that texts vary while shapes do not."""
    tokenizers = [jf.load_tokenizer(name) for name in (ENCODER, DECODER)]
    words = [word for word in Corpus().text.split()[:20_000] if word.isalpha()]
    single = {w for w in set(words) if all(len(t.encode(f" {w}", add_special_tokens=False)) == 1 for t in tokenizers)}
    remaining, rng = itertools.cycle(f" {word}" for word in words if word in single), random.Random(0)
    calls = [Call("bad input", [name]) for name in _BAD_CALLS]
    for (kind, lengths, options), seed in itertools.product(_MIXES, range(_CALLS_A_MIX)):
        texts = ["".join(itertools.islice(remaining, length)) for length in rng.sample(lengths, len(lengths))]
        calls.append(Call(kind, texts, options | {"seed": seed} if kind == "sample" else options))
    return calls


class Runners:
    """One dtype's runners, which all threads share."""

    def __init__(self, dtype: str) -> None:
        self.embedder = jf.Embedder(ENCODER, dtype=dtype)
        self.encoder = jf.Encoder(self.embedder.model, tokenizer=self.embedder.tokenizer)
        self.classifier = jf.Classifier(CLASSIFIER, dtype=dtype)
        self.generator = jf.Generator(DECODER, dtype=dtype)

    def answer(self, call: Call) -> list[Any]:
        """An array, or a generated text or message, for each of the call's texts."""
        texts, options = call.texts, call.options
        match call.kind:
            case "embed":
                return list(self.embedder.embed(texts))
            case "encode":
                return list(self.encoder.encode(texts, **options))
            case "classify":
                return [np.array(list(one.scores.values())) for one in self.classifier.classify(texts)]
            case "score":
                return self.generator.score(texts)
            case "greedy" | "sample" | "beams":
                return [one.text for one in self.generator.generate(texts, **options)]
            case "stream":
                return ["".join(self.generator.stream(texts[0], **options))]
            case "abandon":
                return ["".join(itertools.islice(self.generator.stream(texts[0], **options), _PIECES_READ))]
        try:
            _BAD_CALLS[texts[0]](self)
        except ValueError as error:
            return [str(error)]
        raise AssertionError(f"{texts[0]} was accepted")
