"""Attention, log-probs and other kernels that work on packed sequences."""
