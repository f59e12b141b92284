"""The flow of a control, and the three integrators behind it."""

from reluode.flows.driver import (
    Integrator,
    blow_up_time,
    default_integrator,
    flow,
    flow_and_log_det,
)
from reluode.flows.euler import Euler
from reluode.flows.exact import Exact
from reluode.flows.solver import Diffrax
from reluode.flows.special import exprel

__all__ = [
    "Diffrax",
    "Euler",
    "Exact",
    "Integrator",
    "blow_up_time",
    "default_integrator",
    "exprel",
    "flow",
    "flow_and_log_det",
]
