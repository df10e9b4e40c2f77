"""Finding a model's files, reading users' records, atomic writes and the error types. No JAX."""
