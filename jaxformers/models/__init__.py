"""The architectures: each file holds one's config keys, modules and weight names together."""
