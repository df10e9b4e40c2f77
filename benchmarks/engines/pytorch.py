"""transformers and sentence-transformers, with SDPA where a model has it. In float32, the reference."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageClassification,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    pipeline,
)

from benchmarks.engines import THREADS
from benchmarks.engines.base import BatchedEncoder, Rows, padded

torch.set_num_threads(THREADS)
# If two threads make MKL's first cosine at once, it is sometimes off by 1e-4.
torch.ones(1).cos()


def instructions() -> str:
    return torch.backends.cpu.get_cpu_capability()


def options(dtype: str) -> dict[str, Any]:
    return {"dtype": getattr(torch, dtype)}


class Encoder(BatchedEncoder):
    def __init__(self, source: Path, folder: Path, dtype: str) -> None:
        self.model = AutoModel.from_pretrained(source, **options(dtype))
        self.model.pooler = None

    @torch.inference_mode()
    def forward(self, rows: Rows, pad_to: int | None) -> np.ndarray:
        ids, mask = map(torch.from_numpy, padded(rows, pad_to))
        return self.model(ids, attention_mask=mask).last_hidden_state.float().numpy()


class Embedder:
    def __init__(self, source: Path, folder: Path, dtype: str) -> None:
        self.model = SentenceTransformer(str(source), device="cpu", model_kwargs=options(dtype))

    @torch.inference_mode()
    def embed(self, texts: list[str]) -> np.ndarray:
        return self.model.encode(texts, show_progress_bar=False)


class Generator:
    def __init__(self, source: Path, folder: Path, dtype: str) -> None:
        self.model = AutoModelForCausalLM.from_pretrained(source, **options(dtype))

    @torch.inference_mode()
    def generate(self, prompts: Rows, new: int, beams: int = 1) -> Rows:
        ids = torch.tensor(prompts)
        output = self.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=new,
            min_new_tokens=new,
            num_beams=beams,
            do_sample=False,
            pad_token_id=self.model.config.eos_token_id,
        )
        return output[:, ids.shape[1] :].tolist()

    # These are never timed. They give what other engines' output is checked against.
    stream = decode = generate

    def sample(self, prompts: Rows, new: int, **_: Any) -> Rows:
        return self.generate(prompts, new)

    @torch.inference_mode()
    def score(self, rows: Rows) -> list[np.ndarray]:
        scores = []
        for ids in map(torch.tensor, rows):
            logits = self.model(ids[None], use_cache=False).logits[0, :-1].float()
            scores.append(logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0].numpy())
        return scores

    @torch.inference_mode()
    def logits(self, row: list[int]) -> np.ndarray:
        return self.model(torch.tensor([row]), use_cache=False).logits[0].float().numpy()


class Translator:
    def __init__(self, source: Path, folder: Path, dtype: str) -> None:
        self.model = AutoModelForSeq2SeqLM.from_pretrained(source, **options(dtype))

    @torch.inference_mode()
    def translate(self, sources: Rows, most: int, beams: int) -> Rows:
        order, found = sorted(range(len(sources)), key=lambda index: len(sources[index])), {}
        for start in range(0, len(order), 32):
            members = order[start : start + 32]
            ids, mask = map(torch.from_numpy, padded([sources[index] for index in members], None))
            settings = {"max_new_tokens": most, "num_beams": beams, "early_stopping": beams > 1}
            rows = self.model.generate(ids, attention_mask=mask, **settings)[:, 1:].tolist()
            found |= dict(zip(members, rows, strict=True))
        end = self.model.config.eos_token_id
        return [row[: row.index(end) + 1] if end in row else row for _, row in sorted(found.items())]


class Classifier:
    def __init__(self, source: Path, folder: Path, dtype: str) -> None:
        model = AutoModelForSequenceClassification.from_pretrained(source, **options(dtype))
        self.pipeline = pipeline("text-classification", model, tokenizer=str(source), device="cpu")

    @torch.inference_mode()
    def classify(self, texts: list[str]) -> list[tuple[str, float]]:
        # The pipeline batches texts as they come. Sorting them first spares it most of its padding.
        order = sorted(range(len(texts)), key=lambda i: len(texts[i]))
        results = self.pipeline([texts[i] for i in order], batch_size=32, truncation=True)
        return [(results[i]["label"], results[i]["score"]) for i in np.argsort(order)]


class Reranker:
    def __init__(self, source: Path, folder: Path, dtype: str) -> None:
        self.model = CrossEncoder(str(source), device="cpu", model_kwargs=options(dtype))

    @torch.inference_mode()
    def rerank(self, query: str, documents: list[str]) -> dict[int, float]:
        ranking = self.model.rank(query, documents, batch_size=32, show_progress_bar=False)
        return {int(entry["corpus_id"]): float(entry["score"]) for entry in ranking}


class ImageClassifier:
    def __init__(self, source: Path, folder: Path, dtype: str) -> None:
        self.model = AutoModelForImageClassification.from_pretrained(source, **options(dtype))

    @torch.inference_mode()
    def logits(self, pixels: np.ndarray) -> np.ndarray:
        return self.model(torch.from_numpy(pixels)).logits.float().numpy()
