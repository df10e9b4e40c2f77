"""Ragged Python input in, results out: everything impure that stands around a model."""
