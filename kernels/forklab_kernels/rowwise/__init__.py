"""Norms, softmax, reductions and pointwise kernels."""
