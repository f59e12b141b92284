"""The classical systems of nonlinear control. `reluode.systems` is their public home."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from reluode._base.checks import as_points, require_count, require_positive, require_size
from reluode._base.errors import ReluodeError
from reluode.fields.affine.polynomials import PolynomialField
from reluode.fields.affine.systems import MAX_DIMENSION, VectorField, VectorFields


def _system(
    name: str,
    functions: Sequence[VectorField],
    coordinates: Sequence[str],
    inputs: Sequence[str] | None = None,
    **arguments: float,
) -> VectorFields:
    """A system that a control file rebuilds by calling `NAMED[name](**arguments)`."""
    return VectorFields(
        tuple(functions),
        len(coordinates),
        recipe=json.dumps({"field": "system", "name": name, "arguments": arguments}),
        coordinates=tuple(coordinates),
        inputs=None if inputs is None else tuple(inputs),
    )


def _along(index: int, m: int) -> PolynomialField:
    """The constant field that moves one coordinate."""
    return PolynomialField.parse([str(int(j == index)) for j in range(m)])


@dataclass(frozen=True)
class _Towing:
    """Driving forward at unit speed, with a trailer for each coordinate after the third."""

    length: float

    def __call__(self, x: Float[Array, " m"]) -> Float[Array, " m"]:
        x = jnp.asarray(x) * 1.0
        rates = [jnp.cos(x[2]), jnp.sin(x[2]), jnp.zeros((), x.dtype)]
        speed = jnp.ones((), x.dtype)
        for k in range(3, len(x)):
            bend = x[k - 1] - x[k]
            rates.append(speed * jnp.sin(bend) / self.length)
            speed = speed * jnp.cos(bend)
        return jnp.stack(rates)


@dataclass(frozen=True)
class _Driving:
    """A car whose front wheels roll forward at unit speed."""

    wheelbase: float

    def __call__(self, x: Float[Array, " 4"]) -> Float[Array, " 4"]:
        x = jnp.asarray(x) * 1.0
        speed = jnp.cos(x[3])
        turn = jnp.sin(x[3]) / self.wheelbase
        return jnp.stack(
            [speed * jnp.cos(x[2]), speed * jnp.sin(x[2]), turn, jnp.zeros((), x.dtype)]
        )


def unicycle() -> VectorFields:
    """A wheel that rolls and turns: x′ = v cos θ, y′ = v sin θ, θ′ = ω.

    Returns:
        The system with the state (x, y, θ), and the inputs speed v and turning rate ω.
    """
    return _system("unicycle", [_Towing(1.0), _along(2, 3)], ["x", "y", "θ"], ["v", "ω"])


def car(wheelbase: float = 1.0) -> VectorFields:
    """The kinematic car with front-wheel drive.

    It is x′ = v cos φ cos θ, y′ = v cos φ sin θ, θ′ = v sin φ / wheelbase and φ′ = ω. The point
    (x, y) is the middle of the rear axle, θ is the heading, φ is the steering angle and v is the
    front wheels' speed. With the rear axle's speed v cos φ as the input, θ′ would contain tan φ,
    which has a pole. The paths are the same.

    Args:
        wheelbase: The distance between the axles, in the unit of x and y.

    Returns:
        The system with the state (x, y, θ, φ), and the inputs speed v and steering rate ω.
    """
    require_positive(wheelbase, "the wheelbase")
    wheelbase = float(wheelbase)
    functions: list[VectorField] = [_Driving(wheelbase), _along(3, 4)]
    return _system("car", functions, ["x", "y", "θ", "φ"], ["v", "ω"], wheelbase=wheelbase)


def trailers(n: int, length: float = 1.0) -> VectorFields:
    """A unicycle that tows n trailers, each hitched to the middle of the axle in front of it.

    With θ₀ = θ and v₀ = v, trailer k turns at θ_k′ = v_{k−1} sin(θ_{k−1} − θ_k) / length, and
    moves at the speed v_k = v_{k−1} cos(θ_{k−1} − θ_k).

    Args:
        n: The number of trailers.
        length: The distance from each trailer's axle to its hitch, in the unit of x and y.

    Returns:
        The system with the state (x, y, θ, θ1, …, θn), where (x, y, θ) is the towing unicycle,
        and the inputs speed v and turning rate ω.
    """
    require_count(n, "the number of trailers", 0)
    require_size(n + 3, "a point of this system", MAX_DIMENSION, "coordinates")
    require_positive(length, "a trailer's length")
    n = int(n)
    length = float(length)
    names = ["x", "y", "θ", *(f"θ{k + 1}" for k in range(n))]
    functions: list[VectorField] = [_Towing(length), _along(2, n + 3)]
    return _system("trailers", functions, names, ["v", "ω"], n=n, length=length)


def brockett() -> VectorFields:
    """The Brockett integrator: x′ = u¹, y′ = u², z′ = x u² − y u¹.

    Returns:
        The system with the state (x, y, z). Its z gains twice the area that (x, y) encloses.
    """
    return _system("brockett", [*map(PolynomialField.parse, ["1, 0, -y", "0, 1, x"])], "xyz")


def chained(n: int) -> VectorFields:
    """The chained form: x1′ = u¹, x2′ = u², and xk′ = x(k−1) u¹ for k = 3, …, n.

    Args:
        n: The number of coordinates, which is at least 2.

    Returns:
        The system with the state (x1, …, xn) and two inputs.
    """
    require_count(n, "the dimension of a chained form", 2)
    require_size(n, "a point of this system", MAX_DIMENSION, "coordinates")
    names = [f"x{k + 1}" for k in range(n)]
    first = PolynomialField.parse(["1", "0", *names[1:-1]])
    return _system("chained", [first, _along(1, n)], names, n=int(n))


def double_integrator() -> VectorFields:
    """A unit mass under a force: x′ = v, v′ = u. The drift is (v, 0).

    Returns:
        The system with the state (x, v) and one input.
    """
    return _system("double_integrator", [_along(1, 2)], "xv", ["u"]).with_drift("x2, 0")


def bloch() -> VectorFields:
    """Spins without relaxation: M′ = (gain·u¹, gain·u², offset) × M, for M = (x, y, z).

    The drift is the precession about the z axis, at the spin's offset from resonance in radians
    per unit time. The gain scales the pulse that the spin feels. No field moves the offset or
    the gain, so one control drives an ensemble of different spins. `spins` makes their points.

    Returns:
        The system with the state (x, y, z, offset, gain) and two inputs. Its `invariants` are
        x² + y² + z², the offset and the gain.
    """
    turns = ["0, -x5*x3, x5*x2, 0, 0", "x5*x3, 0, -x5*x1, 0, 0"]
    system = _system("bloch", [*map(PolynomialField.parse, turns)], [*"xyz", "offset", "gain"])
    system = system.with_drift("-x4*x2, x4*x1, 0, 0, 0")
    return replace(system, invariants=("x1^2 + x2^2 + x3^2", "x4", "x5"))


def spins(
    offsets: ArrayLike, gains: ArrayLike = 1.0, direction: ArrayLike | Sequence[float] = (0, 0, 1)
) -> Float[np.ndarray, "N 5"]:
    """The points of an ensemble of `bloch` spins.

    Args:
        offsets: One offset for each spin, or one for all.
        gains: One gain for each spin, or one for all. The offsets and gains are broadcast against
            each other, so a column of offsets and a row of gains give every pair.
        direction: The vector (x, y, z) of all the spins, or one row for each.

    Returns:
        One row (x, y, z, offset, gain) for each spin.
    """
    try:
        pairs = np.stack(np.broadcast_arrays(offsets, gains), -1).reshape(-1, 2)
        vectors = np.broadcast_to(np.asarray(direction), (len(pairs), np.shape(direction)[-1]))
        points = np.hstack([vectors, pairs]).reshape(len(pairs), 5)
    except (ValueError, IndexError) as error:
        raise ReluodeError(
            "each spin needs an offset, a gain and a direction (x, y, z), but their shapes "
            f"do not fit: {error}"
        ) from error
    return as_points(points, "the spins")


NAMED: dict[str, Callable[..., VectorFields]] = {
    system.__name__: system
    for system in (unicycle, car, trailers, brockett, chained, double_integrator, bloch)
}
