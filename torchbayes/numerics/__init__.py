"""Arithmetic that runs both on torch tensors and in compiled loops, and the means to compile it."""
