"""Explicit controls. A `Construction` proposes them, and `classify` verifies what it proposes.

The kernels are pure, and vmap over data sets.
"""

from reluode.construct.clusters import Clusters
from reluode.construct.frames import Frame, frame
from reluode.construct.problem import Candidate, Construction, Problem
from reluode.construct.profiles import Draft
from reluode.construct.runs import Runs, staircase_kernel, triangle_kernel
from reluode.construct.shear import Shear, shear_kernel

__all__ = [
    "Candidate",
    "Clusters",
    "Construction",
    "Draft",
    "Frame",
    "Problem",
    "Runs",
    "Shear",
    "frame",
    "shear_kernel",
    "staircase_kernel",
    "triangle_kernel",
]
