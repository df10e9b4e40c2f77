"""Calibrated int8 and int4: a model in, a model out."""
