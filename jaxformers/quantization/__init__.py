"""Calibrated int8: a model in, a model out."""
