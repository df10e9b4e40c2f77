"""More calibration text, written by the model itself."""

import numpy as np

from jaxformers.batching.rows import Rows, make_rows
from jaxformers.decoding.engine import Engine
from jaxformers.decoding.options import Options
from jaxformers.decoding.requests import Job
from jaxformers.models.model import Model
from jaxformers.programs.signatures import FlatModel

_ROWS, _LENGTH = 32, 256


def with_continuations(model: Model, rows: Rows) -> Rows:
    """For a decoder given fewer than 8,192 tokens: the start of each row, and a seeded sample of what may follow it."""
    length = min(_LENGTH, model.config.max_length)
    if model.head_name != "causal-lm" or model.decoder is not None or len(rows.ids) >= _ROWS * length:
        return rows
    given = [row.tolist() for row in np.split(rows.ids, rows.starts[1:]) if len(row)]
    prompts = [given[index * len(given) // _ROWS][: length // 2] for index in range(_ROWS)]
    options = Options(max_new_tokens=length, max_length=length, do_sample=True)
    job = Job(options)
    for prompt in prompts:
        job.add(model.config, prompt)
    Engine(model, FlatModel.of(model)).run(job)
    texts = sorted(zip(prompts, job.results(), strict=True), key=lambda pair: -len(pair[0]))
    written = [row for row in given if row not in prompts] + [prompt + found.token_ids for prompt, (found,) in texts]
    return make_rows(model.config, written)
