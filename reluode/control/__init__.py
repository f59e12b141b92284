"""The piecewise-constant control that constructions, training, steering and files share.

`Control` is one class in three files: `layers` has what it holds, `editing` the methods that give
another control, and `control` the ways to make one.
"""

from reluode.control.control import Control, own_precision, require_control

__all__ = ["Control", "own_precision", "require_control"]
