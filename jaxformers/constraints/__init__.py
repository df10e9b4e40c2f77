"""Holding a text to a schema, a pattern or a grammar, on llguidance. Start at `grammars.py`."""
