"""What being a regression buys: merged rows, cross-products, and q(u | θ)."""
