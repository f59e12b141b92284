"""Explicit controls. The kernels here are pure and vmap over data sets; `classify` verifies."""

from reluode.construct.frames import Frame, frame
from reluode.construct.profiles import Draft
from reluode.construct.runs import staircase_kernel, triangle_kernel
from reluode.construct.shear import shear_kernel

__all__ = ["Draft", "Frame", "frame", "shear_kernel", "staircase_kernel", "triangle_kernel"]
