"""Control-affine systems x′ = Σ uⁱ V_i(x): the fields are fixed, and only u is chosen."""

import functools
import json
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from reluode._base import ball_functions, balls
from reluode._base.checks import require_count
from reluode._base.errors import ReluodeError
from reluode._base.floats import backend
from reluode.fields import five
from reluode.fields.base import ClosedForm, Durations, Field, Params, State
from reluode.fields.polynomials import PolynomialField

VectorField = Callable[[Array], Array]
Flow = Callable[[Array, State], State]


@dataclass(frozen=True, eq=False)
class VectorFields(Field):
    """JAX functions V_i from Rᵐ to Rᵐ. It is a sequence of them, and the field of a `Control`.

    `flows[i](t, x)`, if known, moves the states x [m, N] along V_i for time t. The fields equal
    `polynomials`, if known, inside the ball of the given `radius`. `recipe` is JSON from which a
    control file rebuilds them. `batched` evaluates all the fields at once, which compiles sooner.
    """

    functions: tuple[VectorField, ...]
    m: int
    flows: tuple[Flow, ...] | None = None
    polynomials: tuple[PolynomialField, ...] | None = None
    radius: float = float("inf")
    recipe: str | None = None
    batched: Callable[[State], Float[Array, "q m N"]] | None = None
    amplitude: ClassVar[str] = "u"
    driftless: ClassVar[bool] = True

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
        point = jax.ShapeDtypeStruct((self.m,), jnp.result_type(float))
        for i, v in enumerate(self):
            if isinstance(v, PolynomialField):
                shape: tuple[int, ...] = (len(v.components),)
            else:
                shape = jax.eval_shape(lambda x, v=v: jnp.asarray(v(x)), point).shape
            if shape != (self.m,):
                raise ReluodeError(f"field {i + 1} has shape {shape}, in dimension {self.m}")

    def __len__(self) -> int:
        return len(self.functions)

    def __iter__(self) -> Iterator[VectorField]:
        return iter(self.functions)

    def __getitem__(self, index: int) -> VectorField:
        return self.functions[index]

    def subset(self, indices: Sequence[int]) -> "VectorFields":
        """The system of the fields at these indices."""
        flows = self.flows and tuple(self.flows[i] for i in indices)
        polynomials = self.polynomials and tuple(self.polynomials[i] for i in indices)
        return VectorFields(
            tuple(self[i] for i in indices), self.m, flows, polynomials, self.radius
        )

    def values(self, x: Float[Array, " m"]) -> Float[Array, "q m"]:
        if self.batched is not None:
            return self.batched(x[:, None])[..., 0]
        return jnp.stack([jnp.asarray(v(x), x.dtype) for v in self])

    def __call__(self, params: Params, x: State) -> State:
        u = params["u"].reshape(len(self), 1, -1)
        if self.batched is not None:
            return (u * self.batched(x)).sum(0)
        values = (
            jax.vmap(lambda point, v=v: jnp.asarray(v(point), x.dtype), 1, 1)(x) for v in self
        )
        return sum((u_i * v for u_i, v in zip(u, values, strict=True)), jnp.zeros_like(x))

    def dimension(self, params: Params) -> int:
        return self.m

    @property
    def closed_form(self) -> ClosedForm | None:
        return OneAtATime(self.flows, self.m) if self.flows else None

    @property
    def sensitive(self) -> bool:
        # The explicit control passes close to poles, and under a cutoff it has no closed form.
        return self.radius < float("inf")

    def require_shapes(self, params: Params) -> None:
        if (shape := params["u"].shape)[1:] != (len(self),) or 0 in shape:
            raise ReluodeError(f"u must have shape [K, {len(self)}] with K ≥ 1, not {shape}")

    def describe(self) -> dict[str, Any]:
        return super().describe() | json.loads(self.recipe or "{}")

    @functools.cached_property
    def _identity(self) -> tuple[Hashable, ...]:
        """What the fields are, however they were made. Equal systems share compiled programs."""
        written = self.polynomials and ";".join(map(str, self.polynomials))
        known = written if self.recipe or self.radius < float("inf") else None
        return known or self.recipe or self.functions, self.radius, self.m, self.flows

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, VectorFields) and self._identity == other._identity

    def __repr__(self) -> str:
        family = json.loads(self.recipe)["field"] if self.recipe else "custom"
        return f"VectorFields({family}, q={len(self)}, m={self.m})"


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
