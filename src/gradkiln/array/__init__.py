"""Tensors, and the NumPy-style functions on them."""
