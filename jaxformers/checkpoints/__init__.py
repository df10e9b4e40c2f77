"""Reading, renaming, checking, placing and writing weights."""
