"""The exact route, for polynomial fields.

- `algebra` builds a basis of their Lie algebra, one length at a time, with FLINT.
- `rank` evaluates that basis at the points, and `echelon` eliminates the values modulo a prime.
- `generation` asks whether the algebra holds all polynomial fields up to a degree.
"""
