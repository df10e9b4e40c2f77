"""T5 and BART against transformers: `python -m benchmarks.measures.encoder_decoders CORPUS [MODEL ...]`.

States, logits and tokens in float32, and what int8 does to the probability of those tokens.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import jaxformers as jf
from benchmarks.comparison.workloads import T5
from benchmarks.corpus import Corpus

SUMMARIZER, ENTAILMENT = "facebook/bart-large-cnn", "facebook/bart-large-mnli"
MODELS = (T5, "google/flan-t5-small", "google/flan-t5-base", SUMMARIZER, ENTAILMENT)


def sources_for(name: str, corpus: Corpus) -> list[str]:
    words = corpus.text.split()
    if name == SUMMARIZER:
        return [" ".join(words[20_000 * index :][: 100 + 90 * index]) for index in range(1, 6)]
    tasks = ("translate English to German", "translate English to French", "summarize")
    return [f"{tasks[index % 3]}: {text}" for index, text in enumerate(corpus.sentences(400)[200::10])]


def scaled_errors(model: Any, original: Any, source: list[int], target: list[int]) -> str:
    inputs = {"input_ids": [source], "decoder_input_ids": [[model.config.decoder_start_token_id, *target[:-1]]]}
    ours, theirs = model(**inputs), original(**{name: torch.tensor(ids) for name, ids in inputs.items()})
    pairs = [(getattr(ours, name), theirs[name].numpy()) for name in ("encoder_last_hidden_state", "logits")]
    return " and ".join(f"{np.abs(a - b).max():.1e} in {np.abs(b).max():.1f}" for a, b in pairs)


def generating(name: str, corpus: Corpus) -> None:
    original = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32)
    tok, generator = transformers.AutoTokenizer.from_pretrained(name), jf.Generator(name)
    sources = sources_for(name, corpus)
    searches: list[dict[str, Any]] = [{"max_new_tokens": 48, "num_beams": beams} for beams in (4, 1)]
    for options in [{}] if name == SUMMARIZER else searches:
        outputs = [original.generate(**tok(text, return_tensors="pt"), **options) for text in sources]
        expected = [output[0, 1:].tolist() for output in outputs]
        alone = [generator.generate(text, **options) for text in sources]
        for how, results in (("alone", alone), ("batched", generator.generate(sources, **options))):
            same = sum(result.token_ids == ids for result, ids in zip(results, expected, strict=True))
            print(f"{name}, {options or 'its own settings'}, {how}: {same} of {len(sources)} have the same tokens")
    errors = scaled_errors(generator.model, original, tok.encode(sources[-1]), expected[-1])
    print(f"{name}: the largest errors of the encoder's states and the logits are {errors}")
    runners = (generator, jf.Generator(name, dtype="int8"))
    exact, rounded = (np.concatenate(runner.score(sources, expected)).mean() for runner in runners)
    print(f"{name}: mean log-probability {exact:.4f}, and in int8 {rounded:.4f} ({rounded / exact - 1:+.2%})")


def zero_shot(name: str, corpus: Corpus) -> None:
    pipeline = transformers.pipeline("zero-shot-classification", name, device="cpu")
    texts, labels = corpus.sentences(400)[200::25], ["war", "family", "money"]
    classifiers = {dtype: jf.Classifier(name, dtype=dtype) for dtype in ("float32", "int8")}
    for multi_label in (False, True):
        found = pipeline(texts, labels, multi_label=multi_label)
        expected = [[one["scores"][one["labels"].index(label)] for label in labels] for one in found]
        for dtype, classifier in classifiers.items():
            results = classifier.classify(texts, candidate_labels=labels, multi_label=multi_label)
            error = np.abs(np.array([list(result.scores.values()) for result in results]) - expected).max()
            print(f"{name}, {dtype}, multi_label={multi_label}: scores are within {error:.1e} of the pipeline's")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.measures.encoder_decoders", description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("models", nargs="*", default=MODELS)
    arguments = parser.parse_args()
    for name in arguments.models:
        with torch.no_grad():
            (zero_shot if name == ENTAILMENT else generating)(name, Corpus(arguments.corpus))


if __name__ == "__main__":
    main()
