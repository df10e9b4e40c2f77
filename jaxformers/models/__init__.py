"""The model, its config and heads, and the families that describe it."""
