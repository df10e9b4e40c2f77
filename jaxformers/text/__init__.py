"""Tokenizers. Nothing here imports JAX."""
