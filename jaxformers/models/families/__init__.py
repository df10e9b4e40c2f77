"""One short file for each family: its config keys, its description and its weight names."""
