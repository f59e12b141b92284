"""Controls that carry the law of a sample to the standard normal law.

`fitting` is the front door. It chains the `slices` of the `columns` and those that `quantiles`
constructs, and has `refinement` train the latter.
"""
