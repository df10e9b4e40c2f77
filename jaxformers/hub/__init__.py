"""Finding and fetching a model's files. No JAX."""
