"""Checks of what the stored numbers of a control really do.

- `certificate` is `certify`. It takes the flow in ball arithmetic from `enclosure`.
- `replay` is the quick check of every construction, by the rounding bounds in `profiles`.
- `misses` decides whether a map of points lands, and `tracking` solves its flow for that.
- `radius` is `robust_radius`. In the plane it traces the `boundary`, and elsewhere it uses
  `branching` on the linear bounds of `relaxation`.
"""
