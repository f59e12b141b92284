"""Finding the controls that steer N points with fixed vector fields.

`steer` is the front door, which checks the problem and chooses among three methods. `network`
trains Euler steps instead. Each method has a room, and none imports another:

- `explicit` writes down a control of the five fields.
- `search` finds a control by continuation, for any fields without a drift.
- `optimal` finds a control of least energy, also under a drift or bounds.

What they share lies below them:

- `goals` states the problem, `outcomes` what a method gives back, and `budget` when it must end.
- `obstacles` finds reasons why no control exists.
- `discretisation` is the differentiable stand-in for the flow.
- `words` has controls in which one field acts at a time, and `projective` those words of the five
  fields that turn, shift and rescale space.
"""
