"""From the files of any supported format to a model."""
