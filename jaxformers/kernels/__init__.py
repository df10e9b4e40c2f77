"""Pure, jittable operations: arrays in, arrays out.

Each has an XLA reference that defines its result, and takes `implementation=`: None picks the fastest
back end that works on the platform being compiled for, and a named one runs or raises.
"""

from jaxformers.kernels.fill import indexed_fill, strided_fill
from jaxformers.kernels.penalty import penalize_previous_tokens
from jaxformers.kernels.reductions import logsumexp
from jaxformers.threads import size_xlas_pool

size_xlas_pool()  # Whatever starts JAX in this package imports the kernels first.

__all__ = ["indexed_fill", "logsumexp", "penalize_previous_tokens", "strided_fill"]
