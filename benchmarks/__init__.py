"""Benchmarks of jaxformers beside its peers. Run `python -m benchmarks --help`."""
