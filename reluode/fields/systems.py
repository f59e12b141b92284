"""Control-affine systems x′ = Σ uⁱ V_i(x): the fields are fixed, and only u is chosen."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from reluode._base.checks import require_count
from reluode._base.errors import ReluodeError
from reluode.fields import Params, State
from reluode.fields.polynomials import PolynomialField

VectorField = Callable[[Array], Array]
Flow = Callable[[Array, State], State]


@dataclass(frozen=True, eq=False)
class VectorFields:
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

    def __post_init__(self) -> None:
        require_count(self.m, "the dimension")
        object.__setattr__(self, "functions", tuple(self.functions))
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

        def pick(items: Any) -> Any:
            return items and tuple(items[i] for i in indices)

        return VectorFields(
            pick(self.functions), self.m, pick(self.flows), pick(self.polynomials), self.radius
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

    # Equal systems share their compilations.
    def _identity(self) -> Any:
        return self.recipe or self.functions, self.m, self.flows and tuple(self.flows)

    def __hash__(self) -> int:
        return hash(self._identity())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, VectorFields) and self._identity() == other._identity()

    def __repr__(self) -> str:
        family = json.loads(self.recipe)["field"] if self.recipe else "custom"
        return f"VectorFields({family}, q={len(self)}, m={self.m})"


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
