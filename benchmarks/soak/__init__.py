"""A long run of mixed calls from many threads."""
