"""The compiled log density of any regression, with its gradient worked out by hand."""
