"""Tokenizers and chat templates. No JAX."""
