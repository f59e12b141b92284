"""The piecewise-constant control that constructions, training, steering and files share."""

from reluode.control.control import Control

__all__ = ["Control"]
