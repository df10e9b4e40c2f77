"""The parts that models are made of.

A layer is built from a spec, with placeholders for its weights, which the loader fills. The residual stream is
float32 whatever the weights' type. What lies between the products of a branch has the context's compute types.
"""
