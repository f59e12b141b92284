"""Explicit controls. A `Construction` proposes them, and a `Job` verifies what it proposes.

- `problem` states the task and the protocol, and `job` keeps the shortest verified control.
- `shear`, `runs`, `clusters` and `line` are the constructions of `classify`.
- `interpolation`, `regions`, `smooth`, `narrow` and `dynamics` have front doors of their own.
- They share `directions`, `frames`, `lattice` and `profiles`.
"""

from reluode.construct.clusters import Clusters as Clusters
from reluode.construct.frames import Frame as Frame
from reluode.construct.frames import frame as frame
from reluode.construct.problem import Candidate as Candidate
from reluode.construct.problem import Problem as Problem
from reluode.construct.profiles import Draft as Draft
from reluode.construct.runs import Runs as Runs
from reluode.construct.runs import staircase_kernel as staircase_kernel
from reluode.construct.runs import triangle_kernel as triangle_kernel
from reluode.construct.shear import Shear as Shear
from reluode.construct.shear import shear_kernel as shear_kernel
