"""The one reading of a table, which every fitter shares.

`rounding` says which values are equal, `copies` which rows are one observation, and `outliers`
which cells lie far beyond their columns. A `Survey` puts the three together, and holds rows out.
"""
