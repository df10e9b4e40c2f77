"""`make gpu-compile`: the real programs, compiled for an H100 on a machine that has none."""
