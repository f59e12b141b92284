"""Steering by continuation, for any fields without a drift.

- `attempts` makes one attempt after another, until one is verified.
- `paths` plans ways for the points that keep them apart, and `continuation` follows them.
- `block` fits one block of steps, and `loops` draws the steps from which that starts.
"""
