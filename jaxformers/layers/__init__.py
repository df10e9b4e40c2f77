"""The parts that models are made of.

A layer is built from a spec, with placeholders for its weights, which the loader fills. The residual stream is
float32 whatever the weights' type. Queries, keys, values and the feed-forward layer's inner activations have the
context's compute type.
"""
