"""The torch engine: any Pyro model, traced once and replayed on any device."""
