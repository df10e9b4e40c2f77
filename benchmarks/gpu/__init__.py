"""`make gpu-check`: the kernels and models on an NVIDIA card, checked and then timed."""
