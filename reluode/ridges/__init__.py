"""Chains of ridge maps, which are what closed-form ReLU controls do.

`chain` has the type and its evaluator. `reading` makes a chain of neurons, and `writing` makes
neurons of a chain. `stages` packs neurons into layers, and has the changes of units. `long_runs`
decides when a chain is worth reading, and `carried` keeps one in a model.
"""

from reluode.ridges.chain import RidgeChain

__all__ = ["RidgeChain"]
