"""The No-U-Turn sampler: one transition, chains that adapt together, and a whole fit."""
