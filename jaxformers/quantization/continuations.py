"""More calibration text, written by the model itself."""

import numpy as np

from jaxformers.batching.rows import Rows, make_rows
from jaxformers.batching.running import FlatModel
from jaxformers.decoding.driver import Decoding, Job, Request, group_requests
from jaxformers.decoding.options import Options
from jaxformers.decoding.prefixes import Prefixes
from jaxformers.decoding.rules import make_rules
from jaxformers.models.model import Model

_ROWS, _LENGTH = 32, 256


def with_continuations(model: Model, rows: Rows) -> Rows:
    """For a decoder given fewer than 8,192 tokens: the start of each row, and a seeded sample of what may follow it."""
    length = min(_LENGTH, model.config.max_length)
    if model.head_name != "causal-lm" or model.decoder is not None or len(rows.ids) >= _ROWS * length:
        return rows
    given = [row.tolist() for row in np.split(rows.ids, rows.starts[1:]) if len(row)]
    prompts = [given[index * len(given) // _ROWS][: length // 2] for index in range(_ROWS)]
    options = Options(max_new_tokens=length, max_length=length, do_sample=True)
    job = Job(model, FlatModel.of(model), options, make_rules(options, None), Prefixes(), None)
    written = [row for row in given if row not in prompts]
    for group in group_requests([Request(prompt, index, 0) for index, prompt in enumerate(prompts)], options, model):
        decoding = Decoding(job, group)
        decoding.complete()
        written += [
            [*request.prompt, *new.token_ids] for request, (new,) in zip(group, decoding.results(), strict=True)
        ]
    return make_rows(model.config, written)
