"""Layer-by-layer comparison with PyTorch."""
