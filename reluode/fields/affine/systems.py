"""Control-affine systems x′ = V₀(x) + Σ uⁱ V_i(x): the fields are fixed, and only u is chosen."""

import dataclasses
import functools
import json
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from reluode._base import ball_functions, balls
from reluode._base.checks import require_count
from reluode._base.errors import ReluodeError
from reluode._base.floats import backend
from reluode.fields.affine import five, series_flow
from reluode.fields.affine.polynomials import PolynomialField
from reluode.fields.base import ClosedForm, Durations, Field, Params, State

VectorField = Callable[[Array], Array]
Invariant = Callable[[Array], Array] | str
Flow = Callable[[Array, State], State]

MAX_DIMENSION = 200  # The fields are traced coordinate by coordinate, so more compile too slowly.


@dataclass(frozen=True, eq=False)
class VectorFields(Field):
    """The system x′ = V₀(x) + Σ uⁱ V_i(x). It is the field of a `Control`, and a sequence of the
    V_i. The drift V₀ is not in that sequence, and has no column in u.

    Args:
        functions: The fields V_i, as JAX functions from Rᵐ to Rᵐ.
        m: The dimension of the state.
        flows: If known, `flows[i](t, x)` moves the states x [m, N] along V_i alone for time t.
            They are not the system's flows if it has a drift.
        polynomials: If known, the polynomials that the V_i equal inside the ball of `radius`.
        radius: The radius of that ball.
        recipe: JSON from which a control file rebuilds the V_i.
        batched: A function that evaluates all the V_i at once, which compiles sooner.
        drift: The field V₀, which no control can switch off or reverse, as a JAX function.
        coordinates: The names of the m coordinates, which label figures.
        inputs: The names of the inputs uⁱ, which label figures.
        invariants: Quantities that no field changes, as JAX functions of the state or as
            polynomials in text. `hormander_rank` checks them, and judges the rank relative to them.
    """

    functions: tuple[VectorField, ...]
    m: int
    flows: tuple[Flow, ...] | None = None
    polynomials: tuple[PolynomialField, ...] | None = None
    radius: float = float("inf")
    recipe: str | None = None
    batched: Callable[[State], Float[Array, "q m N"]] | None = None
    _: KW_ONLY
    drift: VectorField | None = None
    coordinates: tuple[str, ...] | None = None
    inputs: tuple[str, ...] | None = None
    invariants: tuple[Invariant, ...] = ()
    amplitude: ClassVar[str] = "u"

    def __post_init__(self) -> None:
        require_count(self.m, "the dimension")
        object.__setattr__(self, "functions", tuple(self.functions))
        object.__setattr__(self, "flows", self.flows and tuple(self.flows))
        require_count(len(self), "the number of fields")
        if self.flows is not None and len(self.flows) != len(self):
            raise ReluodeError(f"{len(self)} fields need {len(self)} flows, not {len(self.flows)}")
        if all(isinstance(v, PolynomialField) for v in self):
            object.__setattr__(self, "polynomials", self.functions)
            written = {"field": "polynomial", "polynomials": [str(v) for v in self]}
            object.__setattr__(self, "recipe", self.recipe or json.dumps(written))
        for i, v in enumerate(self):
            self._require_field(v, f"field {i + 1}")
        if self.drift is not None:
            self._require_field(self.drift, "the drift")
        for kind, count in (("coordinates", self.m), ("inputs", len(self))):
            if (names := getattr(self, kind)) is not None:
                names = tuple(map(str, names))
                object.__setattr__(self, kind, names)
                if len(names) != count:
                    raise ReluodeError(f"{count} {kind} need {count} names, not {len(names)}")

    def _require_field(self, v: VectorField, name: str) -> None:
        if not callable(v):
            raise ReluodeError(f"{name} must be a function of the state, not {v!r}")
        if isinstance(v, PolynomialField):
            shape: tuple[int, ...] = (len(v.components),)
        else:
            point = jax.ShapeDtypeStruct((self.m,), jnp.result_type(float))
            try:
                shape = jax.eval_shape(lambda x: jnp.asarray(v(x)), point).shape
            except jax.errors.JAXTypeError as error:
                raise ReluodeError(
                    f"JAX cannot trace {name}: write it with jax.numpy in place of numpy or math, "
                    "and with jnp.where in place of if"
                ) from error
        if shape != (self.m,):
            raise ReluodeError(f"{name} has shape {shape}, in dimension {self.m}")

    def __len__(self) -> int:
        return len(self.functions)

    def __iter__(self) -> Iterator[VectorField]:
        return iter(self.functions)

    def __getitem__(self, index: int) -> VectorField:
        return self.functions[index]

    def subset(self, indices: Sequence[int]) -> "VectorFields":
        """The system of some of the fields, with the same drift.

        Args:
            indices: The fields to keep, counted from 0.

        Returns:
            A system with one input for each index.
        """
        flows = self.flows and tuple(self.flows[i] for i in indices)
        polynomials = self.polynomials and tuple(self.polynomials[i] for i in indices)
        return dataclasses.replace(
            self,
            functions=tuple(self[i] for i in indices),
            flows=flows,
            polynomials=polynomials,
            recipe=None,
            batched=None,
            inputs=self.inputs and tuple(self.inputs[i] for i in indices),
        )

    def with_drift(self, drift: VectorField | str | None) -> "VectorFields":
        """The same fields V_i with another drift, which replaces any that they had.

        Args:
            drift: A JAX function from Rᵐ to Rᵐ, a polynomial field as text such as "x2, -x1", or
                None for no drift. A polynomial is saved with a control, and a function is not.

        Returns:
            The new system. It carries no `invariants`, since another drift may change them.
        """
        parsed = PolynomialField.parse(drift) if isinstance(drift, str) else drift
        if parsed is self.drift or (callable(parsed) and parsed == self.drift):
            return self
        return dataclasses.replace(self, drift=parsed, invariants=())

    @property
    def driftless(self) -> bool:
        """Whether the system has no drift."""
        return self.drift is None

    @property
    def drift_polynomial(self) -> PolynomialField | None:
        """The drift, if there is one and it is known to be a polynomial."""
        return self.drift if isinstance(self.drift, PolynomialField) else None

    @property
    def smooth(self) -> bool:
        """Whether the fields and the drift are known to have finite derivatives everywhere."""
        return bool(self.recipe) and (self.driftless or self.drift_polynomial is not None)

    def values(self, x: Float[Array, " m"]) -> Float[Array, "q m"]:
        """The fields V_i at one point, without the drift.

        Args:
            x: The point, of shape [m].

        Returns:
            One row for each field.
        """
        if self.batched is not None:
            return self.batched(x[:, None])[..., 0]
        return jnp.stack([jnp.asarray(v(x), x.dtype) for v in self])

    def __call__(self, params: Params, x: State) -> State:
        def at_points(v: VectorField) -> State:
            return jax.vmap(lambda point: jnp.asarray(v(point), x.dtype), 1, 1)(x)

        u = params["u"].reshape(len(self), 1, -1)
        drift = jnp.zeros_like(x) if self.drift is None else at_points(self.drift)
        if self.batched is not None:
            return drift + (u * self.batched(x)).sum(0)
        return sum((u_i * at_points(v) for u_i, v in zip(u, self, strict=True)), drift)

    def dimension(self, params: Params) -> int:
        return self.m

    @property
    def closed_form(self) -> ClosedForm | None:
        return OneAtATime(self.flows, self.m) if self.flows and self.driftless else None

    @property
    def sensitive(self) -> bool:
        # The explicit control passes close to poles, and under a cutoff it has no closed form.
        return self.radius < float("inf")

    def require_shapes(self, params: Params) -> None:
        if (shape := params["u"].shape)[1:] != (len(self),) or 0 in shape:
            raise ReluodeError(f"u must have shape [K, {len(self)}] with K ≥ 1, not {shape}")

    def flow_on_balls(self, params: Params, durations: Durations) -> list[balls.BallMap] | None:
        fields = [*self, *([self.drift] if self.drift else [])]
        u = np.asarray(params["u"]).tolist()
        polynomials = [v for v in fields if isinstance(v, PolynomialField)]
        if len(polynomials) < len(fields):
            return None
        drift = [] if self.driftless else [1.0]
        times = np.asarray(durations).tolist()
        layers = zip(u, times, strict=True)
        return [series_flow.layer(polynomials, row + drift, t) for row, t in layers if t]

    def coordinate_names(self) -> tuple[str, ...]:
        return self.coordinates or ()

    def input_names(self) -> tuple[str, ...]:
        return self.inputs or ()

    def describe(self) -> dict[str, Any]:
        named = super().describe() | json.loads(self.recipe or "{}")
        if self.drift is None:
            return named
        if self.recipe and self.drift_polynomial:
            return named | {"drift": str(self.drift)}
        return super().describe() | {"drift": "custom"}

    @functools.cached_property
    def _identity(self) -> tuple[Hashable, ...]:
        """What the fields are, however they were made. Equal systems share compiled programs."""
        written = self.polynomials and ";".join(map(str, self.polynomials))
        known = written if self.recipe or self.radius < float("inf") else None
        drift = str(self.drift) if self.drift_polynomial else self.drift
        names = self.coordinates, self.inputs
        return known or self.recipe or self.functions, self.radius, self.m, self.flows, drift, names

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, VectorFields) and self._identity == other._identity

    def __repr__(self) -> str:
        recipe = json.loads(self.recipe or '{"field": "custom"}')
        family = recipe.get("name", recipe["field"])
        drift = "" if self.driftless else ", with drift"
        return f"VectorFields({family}, q={len(self)}, m={self.m}{drift})"


@dataclass(frozen=True)
class OneAtATime(ClosedForm):
    """A layer in which only one field acts follows that field's own flow."""

    flows: tuple[Flow, ...]
    m: int
    condition: ClassVar[str] = "it mixes fields"

    def constrained(self, params: Params) -> tuple[str, ...]:
        return ("u",) if len(self.flows) > 1 else ()

    def first_failure(self, params: Params, durations: Durations) -> Int[Array, ""]:
        xp, u, times = backend(params["u"], durations)
        return xp.append(((u != 0).sum(1) > 1) & (times != 0), True).argmax()

    def prepare(self, params: Params, durations: Durations) -> Params:
        return {"index": jnp.abs(params["u"]).argmax(1), "time": params["u"].sum(1) * durations}

    def step(self, layer: Params, x: State) -> State:
        return jax.lax.switch(layer["index"], self.flows, layer["time"], x)

    def on_balls(self, params: Params, durations: Durations) -> list[balls.BallMap]:
        u = np.asarray(params["u"])
        layers, indices = np.nonzero(u * (np.asarray(durations) != 0)[:, None])
        times = balls.exactly(u[layers, indices]) * balls.exactly(np.asarray(durations)[layers])
        known = [flow.index for flow in self.flows if isinstance(flow, five.FiveFlow)]
        if len(known) == len(self.flows):
            return list(five.on_balls([known[i] for i in indices], times, self.m))
        traced = functools.cache(
            lambda i, n: ball_functions.on_balls(self.flows[i], (), (self.m, n))
        )

        def step(index: int, time: Any, x: balls.Balls) -> balls.Balls:
            # A formula may come back from a pole, so it must be finite at every time on the way.
            end, way = (traced(index, len(x))(t, x.T).T for t in (time, time.union(0)))
            end[~balls.each(lambda v: v.is_finite(), way).astype(bool).all(1)] = time * np.nan
            return end

        return [functools.partial(step, int(i), t) for i, t in zip(indices, times, strict=True)]


def as_fields(fields: VectorFields | Sequence[VectorField], m: int) -> VectorFields:
    """A system in dimension m, from one or from a list of functions."""
    if not isinstance(fields, VectorFields):
        if callable(fields) or not all(map(callable, fields)):
            raise ReluodeError(
                "the fields must be a list of functions, or a family such as five_fields(m)"
            )
        return VectorFields(tuple(fields), m)
    if fields.m != m:
        raise ReluodeError(
            f"the fields live in dimension {fields.m}, and the points in dimension {m}"
        )
    return fields
