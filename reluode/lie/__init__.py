"""Lie brackets, and Hörmander's rank condition.

`rank` is the front door. It finds an upper bound with `invariants`, and a lower one by a route:

- `exact` proves the rank of polynomial fields, over the rationals or modulo a prime.
- `numerical` counts singular values above a tolerance. Its brackets come from Taylor series, or
  from nested `jax.jacfwd`, which is the independent check on all the rest.
- `balls` encloses the Taylor series of elementary formulas, and proves that the brackets which
  the numerical route chose are independent.

`readings` says which exact numbers a float may stand for, and `formulas` reads a JAX function as a
formula, which decides the route. The routes share `words` for the names of brackets, `series` for
power series, and `span` for what they find. `brackets` has single brackets as functions, and
`variation` the commutator and the first variation of flows.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
