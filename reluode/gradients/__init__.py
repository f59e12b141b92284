"""The cost of a control, its gradient by the adjoint, and checks of that gradient.

- `losses` judges one final state. `objective` adds the running cost and the penalties over all the
  points, and `likelihood` is the objective of a density.
- `adjoint` is the hand gradient, whose scan is in `loops`. `fused_gradient` is the same as one GPU
  kernel.
- `gradcheck` compares a gradient with autodiff, and with the finite differences in `differences`.
"""
