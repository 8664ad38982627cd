"""A fit as one netCDF file, laid out as docs/saved-format.md describes."""

from torchbayes.results.storage.files import FORMAT_VERSION, read, save

__all__ = ["FORMAT_VERSION", "read", "save"]
