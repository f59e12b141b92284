"""An animation of five fields sorting out a permutation of points on a circle."""

import numpy as np
from common import arguments

import reluode

args = arguments(__doc__, "permutation.gif")
n = 2 if args.quick else 6
angles = 2 * np.pi * np.arange(n) / n
targets = np.stack([np.cos(angles), np.sin(angles)], 1)
sources = targets[[1, 0] if args.quick else [2, 0, 4, 1, 5, 3]]
# Of a few solutions, the one that stretches least is the easiest to watch.
keys = range(1 if args.quick else 8)
fields = reluode.five_fields(2)
results = [reluode.steer(fields, sources, targets, key=key, method="search") for key in keys]
result = min(results, key=lambda result: result.stretch)
print(result)
reluode.plot.animate(
    result, sources, targets=targets, out=args.out, frames=3 if args.quick else 150
)
