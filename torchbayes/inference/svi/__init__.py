"""Variational inference: the guides, their ELBO, the ascent, and the verdict on the result."""
