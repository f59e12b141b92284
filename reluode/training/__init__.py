"""Training one control by descent, from a user's table to a model.

- `train` has the front doors `train` and `regress`, `settings` their keywords, and `results` the
  models that they give. `goals` decides whether those are `ok`, and `flow_check` whether they are
  flows.
- `data` prepares a table. It takes the split from `rows`, the distances from `neighbours`, the
  changes of units from `units`, and a regression's coordinates from `embedding`.
- `descent` is the one loop of optimiser steps. `optimisation` offers it as the pure `optimise`, and
  `engine` adds validation and the rules for stopping.
- `groups` runs the engine, for one member or many.
"""
