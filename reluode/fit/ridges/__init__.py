"""Ridge maps for training: `smooth` has their differentiable form, and `trainer` the descent."""
