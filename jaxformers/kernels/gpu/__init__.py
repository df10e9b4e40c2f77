"""Kernels for NVIDIA cards: Pallas on Mosaic GPU, and cuDNN's attention."""
