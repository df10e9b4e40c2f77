"""SmolLM2 and Pythia: `python -m benchmarks.measures.language_models CORPUS [--only parity memory reuse steering]`.

Agreement with transformers, the memory of loading in int8, and what reusing a prompt saves and steering costs.
"""

import argparse
import multiprocessing
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.comparison.workloads import SMOLLM2
from benchmarks.corpus import Corpus, checkpoint
from benchmarks.measures.long_rows import megabytes

PYTHIA = "EleutherAI/pythia-70m"
NEW_TOKENS = 16


def transformers_tokens(model: Any, ids: list[int], **options: Any) -> list[int]:
    import torch

    prompt = torch.tensor([ids])
    output = model.generate(prompt, attention_mask=torch.ones_like(prompt), pad_token_id=0, **options)
    return output[0, len(ids) :].tolist()


def parity(corpus: Corpus) -> None:
    import torch
    import transformers

    import jaxformers as jf

    print("| Model | Logits' scale | Ours to PyTorch | Ours to float64 | PyTorch to float64 | Same tokens |")
    print("|---" * 6 + "|")
    for name in (SMOLLM2, PYTHIA):
        original = transformers.AutoModelForCausalLM.from_pretrained(checkpoint(name), dtype=torch.float32)
        tok, generator = transformers.AutoTokenizer.from_pretrained(checkpoint(name)), jf.Generator(checkpoint(name))
        prompts: list[Any] = [" ".join(text.split()[:9]) for text in corpus.sentences(400)[200::10]]
        if tok.chat_template:
            prompts[::2] = [[{"role": "user", "content": f"Who said this? {text}"}] for text in prompts[::2]]
        rows = [
            tok(prompt) if isinstance(prompt, str) else tok.apply_chat_template(prompt, add_generation_prompt=True)
            for prompt in prompts
        ]
        counts = []
        for beams in (1, 3):
            options = {"max_new_tokens": NEW_TOKENS, "num_beams": beams}
            expected = [transformers_tokens(original, row["input_ids"], **options) for row in rows]
            alone = [generator.generate(prompt, **options) for prompt in prompts]
            for how, results in (("alone", alone), ("batched", generator.generate(prompts, **options))):
                same = sum(result.token_ids == ids for result, ids in zip(results, expected, strict=True))
                counts.append(f"{same} of {len(rows)} {'greedy' if beams == 1 else 'with beams'} {how}")

        ids = np.array(corpus.rows(name, [256]))
        with torch.no_grad():
            single, double = (
                original.to(kind)(torch.tensor(ids)).logits.numpy() for kind in (torch.float32, torch.float64)
            )
        ours = np.asarray(generator.model(ids).logits)
        errors = " | ".join(f"{np.abs(a - b).max():.1e}" for a, b in ((ours, single), (ours, double), (single, double)))
        print(f"| {name} | {np.abs(double).max():.0f} | {errors} | {', '.join(counts)} |", flush=True)


def loading_megabytes(folder: Path) -> tuple[float, float, float]:
    """The runtime's own, the peak while loading in int8, and the int8 model's size."""
    import jax

    import jaxformers as jf

    # The runtime includes the tokenizer and XLA's compiler, which a tiny model's calibration sets going.
    tokenizer = jf.load_tokenizer(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    jf.quantize(jf.init({"model_type": "llama", "vocab_size": 64, **sizes}, key=jax.random.key(0)), [[1, 2, 3]])
    runtime = megabytes("VmRSS")
    model = jf.Generator(folder, tokenizer=tokenizer, dtype="int8").model
    return runtime, megabytes("VmHWM"), sum(leaf.nbytes for leaf in jax.tree.leaves(model)) / 1e6


def memory(corpus: Corpus) -> None:
    with multiprocessing.get_context("spawn").Pool(1) as process:
        runtime, peak, size = process.apply(loading_megabytes, (checkpoint(SMOLLM2),))
    times = (peak - runtime) / size
    print(f"Loading in int8 peaks at {peak:.0f} MB: the runtime's {runtime:.0f}, and {times:.2f} times {size:.0f}.")


def seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def reuse(corpus: Corpus) -> None:
    """Ten turns, each a passage of about 150 tokens and a reply of 40."""
    import jaxformers as jf

    words, reply = corpus.text.split()[5000:], {"max_new_tokens": 40, "min_new_tokens": 40}
    print(
        "| Type | Tokens | First token afresh, ms | With reuse, ms | Times sooner | Same reply |",
        "|---" * 6 + "|",
        sep="\n",
    )
    for dtype in ("float32", "int8"):
        chat, messages = jf.Generator(checkpoint(SMOLLM2), dtype=dtype), []

        def fresh(chat: Any = chat) -> Any:
            return jf.Generator(chat.model, tokenizer=chat.tokenizer)

        for turn in range(10):
            messages.append({"role": "user", "content": "Retell this: " + " ".join(words[110 * turn :][:110])})
            if turn < 9:
                messages.append({"role": "assistant", "content": chat.generate(messages, **reply).text})
        afresh, reusing = [], []
        for _ in range(7):
            warm, cold = fresh(), fresh()
            warm.generate(messages[:-2], **reply)
            reusing.append(seconds(lambda: warm.generate(messages, max_new_tokens=1)))  # noqa: B023
            afresh.append(seconds(lambda: cold.generate(messages, max_new_tokens=1)))  # noqa: B023
        same = chat.generate(messages, **reply).token_ids == fresh().generate(messages, **reply).token_ids
        length = len(chat.tokenizer.encode(chat.tokenizer.apply_chat_template(messages)))
        slow, quick = 1000 * statistics.median(afresh), 1000 * statistics.median(reusing)
        print(f"| {dtype} | {length} | {slow:.0f} | {quick:.0f} | {slow / quick:.1f} | {same} |", flush=True)


def steering(corpus: Corpus) -> None:
    import torch
    import transformers

    import jaxformers as jf

    (prompt,), options = corpus.rows(SMOLLM2, [32]), {"max_new_tokens": 64, "min_new_tokens": 64}
    vector = np.random.default_rng(0).normal(0, 3, 576).astype(np.float32)
    replace = {"blocks.15.output": lambda x: x + vector}
    original = transformers.AutoModelForCausalLM.from_pretrained(checkpoint(SMOLLM2), dtype=torch.float32)
    plain = transformers_tokens(original, prompt, **options)
    original.model.layers[15].register_forward_hook(lambda module, inputs, output: output + torch.tensor(vector))
    hooked = transformers_tokens(original, prompt, **options)
    print(f"The hook changes {sum(a != b for a, b in zip(plain, hooked, strict=True))} of PyTorch's 64 tokens.")
    for dtype in ("float32", "int8"):
        generator = jf.Generator(checkpoint(SMOLLM2), dtype=dtype)
        ours = generator.generate(prompt, replace=replace, **options).token_ids
        generator.generate(prompt, **options)
        ratios = [
            seconds(lambda: generator.generate(prompt, **options))  # noqa: B023
            / seconds(lambda: generator.generate(prompt, replace=replace, **options))  # noqa: B023
            for _ in range(7)
        ]
        same = sum(a == b for a, b in zip(ours, hooked, strict=True))
        print(f"{dtype}: {same} of 64 tokens are the hook's, at {statistics.median(ratios):.0%} of the plain speed.")


def main() -> None:
    measures = {measure.__name__: measure for measure in (memory, reuse, steering, parity)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.measures.language_models", description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--only", nargs="+", choices=measures, default=list(measures))
    arguments = parser.parse_args()
    for name in arguments.only:
        measures[name](Corpus(arguments.corpus))


if __name__ == "__main__":
    main()
