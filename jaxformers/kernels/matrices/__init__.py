"""The forms that a weight matrix can take."""
