"""The pilot fit, which finds a regression's modes and the coordinates that suit them."""
