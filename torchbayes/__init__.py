"""brms-style Bayesian regression on PyTorch and Pyro."""
