"""Convolution: forward, in two dimensions."""
