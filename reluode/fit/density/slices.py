"""Slices, which are the ridge maps of a density's flow, and the control that realises them."""

import numpy as np

from reluode._base.checks import Points
from reluode.control import Control
from reluode.fit.ridges.smooth import SmoothChain
from reluode.ridges import stages, writing
from reluode.ridges.chain import RidgeChain, Vector

# A smooth slice bends at these heights, in standard units.
REACH = 3.0
NODES = np.linspace(-REACH, REACH, 25)
MOST_PIECES = 16  # A true slice has at most this many pieces between two nodes.


def standardising(a: Vector, centre: float, scale: float) -> RidgeChain:
    """The slice that takes the height h to (h − centre)/scale."""
    return RidgeChain.of_knots(a, np.array([centre, centre + scale]), np.array([0.0, 1.0]))


def still(a: Vector) -> SmoothChain:
    """The smooth slice along a that moves nothing."""
    return SmoothChain(a, 0 * a, 0 * NODES, 0 * NODES, np.zeros(()), REACH)


def piecewise(smooth: SmoothChain, z: Points) -> RidgeChain:
    """The true slice that stands for a smooth one on these rows.

    Where a share m of them lies between two nodes, across which the logarithm of the slope
    changes by Δ, n pieces lose m Δ²/(24 n²) of the mean log-likelihood. The counts below make
    the total loss least for their sum, and keep it under the noise of so many rows.
    """
    counts = np.histogram(z @ smooth.a, NODES)[0]
    wanted = np.cbrt(2 * counts * np.diff(smooth.inner_log_slopes) ** 2)
    places = np.r_[0, np.cumsum(np.ceil(wanted).clip(1, MOST_PIECES))]
    inner = np.interp(np.arange(places[-1] + 1), places, NODES)
    return smooth.through(np.r_[-REACH - 1, inner, REACH + 1])


def log_likelihoods(z: Points, log_det: Vector) -> Vector:
    """The log-density at points that a flow has taken to z."""
    return log_det - (z * z).sum(1) / 2 - z.shape[1] * np.log(2 * np.pi) / 2


def control_of(slices: RidgeChain, centre: Vector, horizon: float) -> Control:
    """The ReLU control that subtracts the centre, and then maps through the slices."""
    middle, offset = writing.stages_of(slices, np.zeros(len(centre)))
    whole = [stages.translation(-centre), *middle, stages.translation(-offset)]
    return stages.control_of(whole, 1, horizon)
