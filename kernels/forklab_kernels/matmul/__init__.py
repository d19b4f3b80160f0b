"""Matmul, with its fused prologues and epilogues."""
