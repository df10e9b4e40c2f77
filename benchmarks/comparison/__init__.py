"""The comparison with peers that `python -m benchmarks` runs."""
