"""A checkpoint as a float32 GGUF file, by llama.cpp's converter. The benchmark passes ids, so it has no vocabulary."""

import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks.engines import LLAMA


def export(folder: Path, path: Path) -> None:
    sys.path[:0] = [str(LLAMA / "source"), str(LLAMA / "source/gguf-py")]
    import gguf
    from conversion import get_model_class

    config = json.loads((folder / "config.json").read_text())
    converter = get_model_class(config["architectures"][0])
    converter.no_mtp = True  # No engine drafts.

    class WithoutVocabulary(converter):
        model_arch = converter.model_arch

        def set_vocab(self) -> None:
            self.gguf_writer.add_tokenizer_model("none")
            self.gguf_writer.add_vocab_size(config["vocab_size"])
            if "type_vocab_size" in config:
                self.gguf_writer.add_token_type_count(config["type_vocab_size"])

        def modify_tensors(self, tensor: Any, name: str, block: int | None) -> Iterable[tuple[str, Any]]:
            # It fails on the masks that GPT-2's file holds.
            return () if name.endswith(".attn.bias") else super().modify_tensors(tensor, name, block)

    WithoutVocabulary(folder, gguf.LlamaFileType.ALL_F32, path).write()
