"""From a model to files: saving, exporting and converting."""
