"""What a method of steering tells its caller, while it works and when it ends."""

from collections.abc import Callable

from reluode.models.landing import Landing
from reluode.models.transport import Transport

# This takes the work done, the work in all, and the present miss.
Report = Callable[[float, float, float], None]
# This is a model, its verified misses, and its stretch.
Outcome = tuple[Transport, Landing, float]
