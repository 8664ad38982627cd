"""The compiled engine: a regression's density as C functions, compiled once for all models."""
