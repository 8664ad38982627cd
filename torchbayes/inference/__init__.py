"""NUTS and SVI. They see a density or a Pyro model, never a formula or a DataFrame."""
