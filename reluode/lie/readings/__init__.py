"""The numbers that a float may stand for, all of which a proof must cover.

- `points` lists the exact readings of a table of points.
- `constants` gives each constant of a field a radius.
"""
