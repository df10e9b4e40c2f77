"""What is kept in the user's cache folder so that a later start is sooner. No JAX."""
