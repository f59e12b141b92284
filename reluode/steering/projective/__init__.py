"""Words of the five fields that act as projective maps, for the search and the explicit control.

- `turns` has the linear maps, which point the other fields in any direction.
- `units` has the shifts and scalings that bring data in any units to about the unit cube.
"""
