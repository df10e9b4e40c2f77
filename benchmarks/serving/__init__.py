"""`jaxformers serve` under load, on loopback."""
