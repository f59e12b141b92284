"""Controls of neurons that are fitted to data, each by a method of its own.

- `classifier` is the default of `classify`, and `density` is `fit_density`. Both train a chain of
  ridge maps with `ridges`.
- `few_layers` is the method "search" of `classify`, and `autonomous` fits one wide layer.
"""
