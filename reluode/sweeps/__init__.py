"""Training many controls at once, over grids of settings and data sets."""
