"""The route through ball arithmetic, for fields that are written with elementary functions.

- `enclosures` expands the fields into Taylor series whose coefficients have proved radii.
- `proof` forms brackets of those series, and proves that they are independent.
"""
