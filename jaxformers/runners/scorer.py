"""The half of a `Generator` that scores given text."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxformers.batching.rows import make_rows
from jaxformers.decoding.logprobs import MOST_ALTERNATIVES
from jaxformers.decoding.scoring import next_token_scores, sliding_windows, target_scores, unpacked
from jaxformers.errors import InputError, check_integer
from jaxformers.models.placement import own_mesh
from jaxformers.runners.inputs import Batch, Input, in_chunks
from jaxformers.runners.prompted import Prompt, PromptedRunner
from jaxformers.text.tokenizer import codec_of


@dataclass(frozen=True)
class Attribution:
    """A control code's share (`score`) of the probability that all codes together give a text."""

    control_code: str
    score: float
    log_probability: float


class Scorer(PromptedRunner):
    def score(
        self,
        texts: Prompt | Iterable[Prompt] | Batch,
        targets: Input | Iterable[Input] | None = None,
        *,
        logprobs: int | None = None,
        src_lang: str | None = None,
        tgt_lang: str | None = None,
    ) -> Any:
        """For each text, an array with the log-probability of each token after the first.

        With `targets`, that of each token of a text's target, as what follows the text. Several targets may share
        one text. An encoder-decoder needs targets, and scores their special tokens too.

        With `logprobs=n`, a list of `TokenLogprob` takes the array's place, each with its n likeliest rivals.
        `src_lang` and `tgt_lang` are for NLLB and M2M-100.

        >>> generator = jf.Generator("distilbert/distilgpt2")
        >>> generator.score("The cat sat.").shape, generator.score("The cat", " sat.").shape
        ((3,), (2,))
        """
        if src_lang is not None or tgt_lang is not None:
            return self._in_languages(src_lang, tgt_lang).score(texts, targets, logprobs=logprobs)
        inputs, single = self._prompts(texts)
        self._refuse_far_too_long(inputs)
        if logprobs is not None:
            logprobs = check_integer("logprobs", logprobs, 0, MOST_ALTERNATIVES)
        alternatives = 0 if logprobs is None else min(MOST_ALTERNATIVES, self._model.config.vocab_size)
        if targets is None:
            rows = list(self._scores(self._without_messages(inputs, add_generation_prompt=False), alternatives))
        else:
            endings, single_target = self._inputs(targets)
            rows = self._target_scores(inputs * len(endings) if single else inputs, endings, alternatives)
            single = single and single_target
        scores = [unpacked(row, logprobs) for row in rows]
        return scores[0] if single else scores

    def perplexity(self, text: Prompt | Batch, *, window: int | None = None, stride: int | None = None) -> float:
        """The perplexity of a text of any length.

        Args:
            window: The tokens read at once. The default is the model's limit.
            stride: How far the window moves. The default, half a window, gives later tokens at least half
                a window of context.

        >>> generator = jf.Generator("distilbert/distilgpt2")
        >>> generator.perplexity("The cat sat.") < generator.perplexity("Sat cat the.")
        True
        """
        limit = self._model.config.max_length
        window = limit if window is None else check_integer("window", window, 2, limit)
        stride = window // 2 if stride is None else check_integer("stride", stride, 1, window - 1)
        (ids,), _ = self._to_ids(self._without_messages([self._only(text, "perplexity")], add_generation_prompt=False))
        if len(ids) < 2:
            raise InputError("The text has fewer than 2 tokens, so nothing in it can be scored.")
        spans = list(sliding_windows(len(ids), window, stride))
        scores = self._scores(ids[start:end] for start, end, _ in spans)
        total = sum(float(row[-fresh:].sum(dtype=np.float64)) for (*_, fresh), row in zip(spans, scores, strict=True))
        return math.exp(-total / (len(ids) - 1))

    def attribute(self, text: Input) -> list[Attribution]:
        """CTRL's source attribution: the control codes, ranked by how likely each makes `text`."""
        codes = self._control_codes("attribute")
        inputs = self._without_messages([self._only(text, "attribute")], add_generation_prompt=False)
        self._refuse_far_too_long(inputs)
        (ids,), _ = self._to_ids(inputs)
        if not len(ids):
            raise InputError("The text is empty. attribute needs at least 1 token.")
        totals = np.array([row.sum(dtype=np.float64) for row in self._scores([code, *ids] for code in codes.values())])
        shares = np.exp(totals - np.logaddexp.reduce(totals))
        ranked = map(Attribution, codes, shares.tolist(), totals.tolist())
        return sorted(ranked, key=lambda source: -source.log_probability)

    def _refuse_encoder_decoder(self) -> None:
        if self._model.decoder is not None:
            raise InputError("An encoder-decoder scores a target given its source. Use score(texts, targets).")

    def _scores(
        self, inputs: Iterable[Input], alternatives: int = 0
    ) -> Iterator[Float[np.ndarray, "length-1 entries"]]:
        self._refuse_encoder_decoder()
        program = functools.partial(next_token_scores, self._flat, alternatives=alternatives)
        inputs = list(inputs)
        with self._progress(len(inputs)) as advance:
            for chunk in in_chunks(inputs):
                rows = make_rows(self._model.config, self._to_ids(chunk)[0])
                yield from (row[:-1] for row in self._run_rows(program, rows, per_token=True, advance=advance))

    def _target_scores(self, inputs: list[Prompt], targets: list[Input], alternatives: int) -> list[np.ndarray]:
        self._refuse_far_too_long(targets)
        if len(targets) != len(inputs):
            raise InputError(f"There are {len(inputs)} texts but {len(targets)} targets. Give one for each text.")
        prompts = self._prompt_ids(inputs)
        if self._model.decoder is not None:
            return self._answer_scores(prompts, targets, alternatives)
        ends = map(self._target_ids, inputs, targets, prompts)
        rows = [[*ids, *end] for ids, end in zip(prompts, ends, strict=True)]
        return [row[len(ids) - 1 :] for ids, row in zip(prompts, self._scores(rows, alternatives), strict=True)]

    def _answer_scores(self, sources: list[list[int]], targets: list[Input], alternatives: int) -> list[np.ndarray]:
        def ids_of(target: Input) -> Sequence[int]:
            if not isinstance(target, str):
                return target
            codec = codec_of(self._require_tokenizer())
            if codec.languages is not None and codec.languages.target is None:
                raise InputError("A target's tokens begin with its language. Give tgt_lang.")
            return codec.for_targets.encode_rows([target]).ids[0]

        config = self._model.config
        with own_mesh(self._model):
            return target_scores(
                self._flat,
                config,
                make_rows(config, sources),
                make_rows(config, list(map(ids_of, targets))),
                alternatives,
            )

    def _target_ids(self, prompt: Prompt, target: Input, prompt_ids: list[int]) -> Sequence[int]:
        if not isinstance(target, str):
            return target
        tokenizer = self._require_tokenizer()
        if isinstance(prompt, str):
            # Encoded alone, a target could gain the space that some vocabularies put before a text.
            whole = tokenizer.encode(prompt + target)
            if whole[: len(prompt_ids)] == prompt_ids:
                return whole[len(prompt_ids) :]
        return tokenizer.encode(target, add_special_tokens=False)
