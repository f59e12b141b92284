"""The flow of a control, and the integrators behind it."""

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
