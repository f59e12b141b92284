"""Figures. Each function draws on `ax=`, or on new axes, returns them and sets nothing global."""

from reluode.plot.states import regions, trajectories
from reluode.plot.style import panels, save

__all__ = ["panels", "regions", "save", "trajectories"]
