"""Native CPU kernels, as XLA custom calls. Each stands behind an XLA reference that defines its result."""
