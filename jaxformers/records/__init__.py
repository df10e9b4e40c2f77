"""Reading users' files, and writing results atomically. No JAX."""
