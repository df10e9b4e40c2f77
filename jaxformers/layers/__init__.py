"""The parts that models are made of.

A layer is built with placeholders for its weights, which the loader fills. Activations between layers
are float32 whatever the weights' type.
"""
