"""llama.cpp, built for this machine and called through libllama. Its own quantizer makes Q8_0 and Q4_0."""

import ctypes
import json
import re
from pathlib import Path

import numpy as np

from benchmarks.cache import converted
from benchmarks.compiling import library
from benchmarks.engines import LLAMA, THREADS, is_capped
from benchmarks.engines.base import MeanEmbedder, Rows

PACK_TOKENS = 256  # the best of 128, 256 and 512 on paragraphs
PACK_ROWS = 64
WINDOW = 1024  # tokens for each row of a decoder
FILE_TYPES = {"int8": 7, "int4": 2, "Q4_K_M": 15}  # from llama.h

_BUILD = next(LLAMA.glob("*.tar.gz")).name.removesuffix(".tar.gz")
VERSIONS = {"llama.cpp": f"from {_BUILD}"}

if is_capped():  # A library of this name is loaded only once, so this one stands in for the machine's own.
    ctypes.CDLL(str(LLAMA / "avx2/bin/libggml-cpu.so"))
_HEADERS = [f"-I{LLAMA}/source/include", f"-I{LLAMA}/source/ggml/include"]
_LINKING = [f"-L{LLAMA}/native/bin", f"-Wl,-rpath,{LLAMA}/native/bin", "-lllama"]
_lib = library(Path(__file__).with_suffix(".c"), *_HEADERS, *_LINKING)
_lib.open_model.restype = _lib.open_context.restype = ctypes.c_void_p
_lib.forward.restype = ctypes.POINTER(ctypes.c_float)
_lib.llama_print_system_info.restype = ctypes.c_char_p


def instructions() -> str:
    return " ".join(re.findall(r"(\w+) = 1", _lib.llama_print_system_info().decode()))


def prepare(folder: Path, dtype: str) -> Path:
    stem = f"{_BUILD}/{folder.name}"
    full = converted(f"{stem}-float32.gguf", _export, folder)
    return full if dtype == "float32" else converted(f"{stem}-{dtype}.gguf", _quantize, full, dtype)


def _export(folder: Path, path: Path) -> None:
    from benchmarks.engines.gguf_export import export

    export(folder, path)


def _quantize(full: Path, dtype: str, path: Path) -> None:
    if _lib.quantize(bytes(full), bytes(path), FILE_TYPES[dtype]):
        raise RuntimeError(f"llama.cpp could not quantize {full}")


def _handle(address: int | None) -> ctypes.c_void_p:
    if not address:
        raise RuntimeError("llama.cpp could not load the model")
    return ctypes.c_void_p(address)


class Context:
    """Room for `rows` sequences and `tokens` in all, giving `width` hidden states or logits for a token."""

    def __init__(self, model: ctypes.c_void_p, rows: int, tokens: int, width: int, *, encoder: bool) -> None:
        self.width, self.encoder = width, encoder
        self.handle = _handle(_lib.open_context(model, rows, tokens, THREADS, encoder))

    def forward(self, rows: Rows, start: int = 0, *, last_only: bool = False) -> np.ndarray:
        """Outputs for rows that continue from position `start`, end to end, in llama.cpp's own buffer."""
        if not start:
            _lib.forget(self.handle)
        tokens = [
            (token, start + i, index, not last_only or i == len(row) - 1)
            for index, row in enumerate(rows)
            for i, token in enumerate(row)
        ]
        *columns, wanted = np.array(tokens, np.int32).T.copy()
        arrays = [array.ctypes for array in (*columns, wanted.astype(np.int8))]
        if not (outputs := _lib.forward(self.handle, self.encoder, len(tokens), *arrays)):
            raise RuntimeError("llama.cpp refused the batch")
        return np.ctypeslib.as_array(outputs, (int(wanted.sum()), self.width))


class Encoder:
    def __init__(self, source: Path, folder: Path, dtype: str) -> None:
        config = json.loads((folder / "config.json").read_text())
        model = _handle(_lib.open_model(bytes(source)))
        self.context = Context(model, PACK_ROWS, config["max_position_embeddings"], config["hidden_size"], encoder=True)

    def encode(self, rows: Rows, pad_to: int | None = None) -> list[np.ndarray]:
        states: list[np.ndarray] = []
        for pack in _packs(rows):
            states += np.split(self.context.forward(pack).copy(), np.cumsum([len(row) for row in pack[:-1]], dtype=int))
        return states


def _packs(rows: Rows) -> list[Rows]:
    """Rows go in without padding, but attention spans the whole pack, so a pack is kept short."""
    packs: list[Rows] = [[]]
    for row in rows:
        if len(packs[-1]) == PACK_ROWS or (packs[-1] and sum(map(len, packs[-1])) + len(row) > PACK_TOKENS):
            packs.append([])
        packs[-1].append(row)
    return packs


class Embedder(MeanEmbedder):
    encoder_class = Encoder

    def means(self, rows: Rows) -> list[np.ndarray]:
        return [states.mean(0) for states in self.encoder.encode(rows)]


class Generator:
    def __init__(self, source: Path, folder: Path, dtype: str) -> None:
        self.config = json.loads((folder / "config.json").read_text())
        self.model = _handle(_lib.open_model(bytes(source)))
        self.contexts: dict[tuple[int, int], Context] = {}
        self.holding_prompt: Context | None = None

    def generate(self, prompts: Rows, new: int) -> Rows:
        return self._steps(self._context(len(prompts), len(prompts[0]) + new), prompts, 0, new)

    def decode(self, prompts: Rows, new: int) -> Rows:
        """After the first call the prompt is cached, but for its last token."""
        last = len(prompts[0]) - 1
        if self.holding_prompt is None:
            self.holding_prompt = Context(self.model, 1, last + new, self.config["vocab_size"], encoder=False)
            self.holding_prompt.forward(prompts, last_only=True)
        _lib.forget_from(self.holding_prompt.handle, last)
        return self._steps(self.holding_prompt, [prompts[0][last:]], last, new)

    def _steps(self, context: Context, rows: Rows, start: int, new: int) -> Rows:
        steps = []
        for _ in range(new):
            logits = context.forward(rows, start, last_only=True)
            logits[:, self.config["eos_token_id"]] = -np.inf
            steps.append(logits.argmax(-1))
            start, rows = start + len(rows[0]), steps[-1][:, None].tolist()
        return np.transpose(steps).tolist()

    def score(self, rows: Rows) -> list[np.ndarray]:
        scores = []
        for row in rows:
            logits = self._context(1).forward([row])[:-1]
            logits -= logits.max(-1, keepdims=True)
            scores.append(logits[np.arange(len(logits)), row[1:]] - np.log(np.exp(logits).sum(-1)))
        return scores

    def logits(self, row: list[int]) -> np.ndarray:
        return self._context(1).forward([row]).copy()

    def _context(self, rows: int, length: int = WINDOW) -> Context:
        size = (rows, rows * max(length, WINDOW))
        if size not in self.contexts:
            self.contexts[size] = Context(self.model, *size, self.config["vocab_size"], encoder=False)
        return self.contexts[size]
