"""Figures. Each function draws on `ax=`, or on new axes, returns them and sets nothing global."""

from reluode.plot.controls import basic_actions, collapse, control_over_time, coordinate, profile
from reluode.plot.curves import history, predictions, rank_growth, sweep_curves, taylor_slope
from reluode.plot.decisions import regions, robustness
from reluode.plot.densities import animate_density, density, samples
from reluode.plot.states import animate, snapshots, trajectories
from reluode.plot.style import panels, save

__all__ = [
    "animate",
    "animate_density",
    "basic_actions",
    "density",
    "samples",
    "collapse",
    "control_over_time",
    "coordinate",
    "predictions",
    "profile",
    "history",
    "rank_growth",
    "sweep_curves",
    "taylor_slope",
    "panels",
    "regions",
    "robustness",
    "save",
    "snapshots",
    "trajectories",
]
