"""Ragged rows to a few fixed shapes, and back."""
