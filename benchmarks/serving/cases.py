"""The soak test's requests: good ones with PyTorch's answers, and bad ones with the status that each deserves."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.corpus import Corpus
from benchmarks.serving.chatting import MODEL as CHAT
from benchmarks.serving.client import Reply, request
from benchmarks.serving.embedding import MODEL as EMBEDDER

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
MODELS = [EMBEDDER, RERANKER, CHAT]
_TOLERANCE = 1e-3


@dataclass
class Case:
    kind: str
    message: bytes
    expected: Any = None
    """A seeded sample gets its own when it is first sent, alone."""
    status: int = 200

    def answer_in(self, reply: Reply) -> Any:
        if self.kind == "embed":
            return [entry["embedding"] for entry in reply.json()["data"]]
        if self.kind == "rerank":
            return [entry["score"] for entry in sorted(reply.json(), key=lambda entry: entry["index"])]
        if self.kind == "stream":
            return "".join(text for _, text in reply.chat_pieces())
        return reply.json()["choices"][0]["message"]["content"]

    def is_right(self, reply: Reply) -> bool:
        if reply.status != self.status or self.status != 200 or self.kind == "abandoned":
            return reply.status == self.status
        found = self.answer_in(reply)
        if self.expected is None:
            self.expected = found
        if isinstance(found, str):
            return found == self.expected
        return np.shape(found) == np.shape(self.expected) and np.allclose(found, self.expected, 0, _TOLERANCE)


def good_cases() -> list[Case]:
    import torch
    import transformers
    from sentence_transformers import CrossEncoder, SentenceTransformer

    corpus, cases = Corpus(), []
    sentences, paragraphs = corpus.sentences(200), corpus.paragraphs(60)
    embedder, reranker = SentenceTransformer(EMBEDDER, device="cpu"), CrossEncoder(RERANKER, device="cpu")
    for texts in [*([one] for one in sentences[:20]), sentences[20:28], sentences[30:90], paragraphs[:12]]:
        cases.append(Case("embed", request("/v1/embeddings", {"input": texts}), embedder.encode(texts)))
    for index, query in enumerate(sentences[100:106]):
        texts = paragraphs[index * 5 :][:5]
        scores = reranker.predict([(query, text) for text in texts])
        cases.append(Case("rerank", request("/rerank", {"query": query, "texts": texts, "raw_scores": True}), scores))

    tokenizer = transformers.AutoTokenizer.from_pretrained(CHAT)
    model = transformers.AutoModelForCausalLM.from_pretrained(CHAT, dtype=torch.float32)
    for index, text in enumerate([*sentences[110:120], " ".join(paragraphs[:4]), " ".join(paragraphs[:14])]):
        messages, length = [{"role": "user", "content": f"Explain: {text}"}], 8 + 3 * index
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**prompt, do_sample=False, max_new_tokens=length)[0, prompt["input_ids"].shape[1] :]
        body = {"messages": messages, "max_tokens": length, "temperature": 0, "stream": bool(index % 2)}
        reply = tokenizer.decode(ids, skip_special_tokens=True)
        cases.append(Case("stream" if index % 2 else "chat", request("/v1/chat/completions", body), reply))
        if index < 4:
            body = {"messages": messages, "max_tokens": length, "seed": index, "top_p": 0.9, "stop": ["\n\n"]}
            cases.append(Case("sample", request("/v1/chat/completions", body)))
    return cases


def bad_cases() -> list[Case]:
    chat = {"messages": [{"role": "user", "content": "Tell me a very long story."}], "max_tokens": 400}
    malformed = [
        ("/v1/embeddings", b'{"input": ["cut sho', 400),
        ("/v1/embeddings", b"\xff\xfe\x00", 400),
        ("/v1/embeddings", {"input": [[1, 2, 3]]}, 400),
        ("/v1/embeddings", {"input": "a", "dimensions": 9999}, 400),
        ("/v1/chat/completions", chat | {"tools": [{"type": "function"}]}, 400),
        ("/v1/chat/completions", chat | {"logit_bias": {"999999": 1}}, 400),
        ("/v1/completions", {"prompt": [10**8]}, 400),
        ("/rerank", {"query": 7}, 400),
        ("/nowhere", {}, 404),
    ]
    oversized = [
        ("/v1/embeddings", json.dumps({"input": "a " * 4_200_000}).encode(), 413),
        ("/v1/embeddings", {"input": ["a"] * 3000}, 413),
        ("/v1/completions", {"prompt": "word " * 9000}, 400),
        ("/v1/chat/completions", chat | {"n": 128}, 413),
    ]
    abandoned = [
        request("/v1/chat/completions", chat),
        request("/v1/chat/completions", chat | {"stream": True}),
        request("/v1/embeddings", {"input": Corpus().sentences(1000)}),
        request("/v1/embeddings", {"input": "A body that never arrives whole."})[:-9],
    ]
    return [
        *(Case("malformed", request(path, body), status=status) for path, body, status in malformed),
        *(Case("oversized", request(path, body), status=status) for path, body, status in oversized),
        *(Case("abandoned", message) for message in abandoned),
    ]
