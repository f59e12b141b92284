"""The numerical route, which counts singular values above a tolerance.

- `twins` sets that tolerance, by computing every bracket a second time from shaken numbers.
  `rounding` estimates how hard a JAX function must be shaken.
- `growth` adds ever longer brackets from a source, until the rank is reached or a limit is.
- `expansions` is the source that multiplies Taylor series. They come from ball arithmetic where
  that can follow the fields, and otherwise from `taylor`, which expands any JAX function.
- `jacfwd` is the source that nests `jax.jacfwd`.
- `lyndon` has the traceable form of the series' brackets, which fixes their length in advance.
"""
