"""The piecewise-constant control that constructions, training, steering and files share."""

from reluode.control.control import Control, own_precision, require_control

__all__ = ["Control", "own_precision", "require_control"]
