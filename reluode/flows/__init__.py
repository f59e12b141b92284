"""The flow of a control, and the integrators behind it.

`flow` takes one of four routes, each with a file of its own.

- `euler`: one Euler step a layer, if the control stands for a ResNet.
- `ridges`: one search for each long run of ReLU neurons with parallel hyperplanes.
- `exact`: the field's closed form, layer by layer.
- `solver`: an adaptive solver, wherever no closed form holds.

The control's values decide among the last three. `shortcuts` makes that choice under a trace.
"""

from reluode.flows.driver import default_integrator, flow, trainable
from reluode.flows.euler import Euler
from reluode.flows.exact import Exact, blow_up_time
from reluode.flows.integrator import Integrator
from reluode.flows.log_det import flow_and_log_det
from reluode.flows.solver import Diffrax

__all__ = [
    "Diffrax",
    "Euler",
    "Exact",
    "Integrator",
    "blow_up_time",
    "default_integrator",
    "flow",
    "flow_and_log_det",
    "trainable",
]
