"""The one training loop: an optax optimiser applied to any pytree of parameters."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PyTree, ScalarLike

from reluode._base.errors import ReluodeError
from reluode.gradients.loops import scan_to

Scalar = Float[Array, ""]
# The objective and its gradient, from the parameters and the number of the step.
ValueAndGrad = Callable[[PyTree, Int[Array, ""]], tuple[Scalar, PyTree]]
Part = TypeVar("Part")

MAX_GRADIENT_NORM = 1.0  # Clipping keeps one steep step out of Adam's moments.
WARM_UP_PARTS = 20  # The rate rises in the first of so many parts, while Adam's moments settle.


class Descent(NamedTuple):
    """The state of the loop after `step` steps. `notes` belong to the caller's `review`."""

    params: PyTree
    optimiser: optax.OptState
    step: Int[Array, ""]
    notes: PyTree = None

    @property
    def solution(self) -> PyTree:
        """The parameters to use. A schedule-free optimiser takes its gradients at other ones."""
        for state in _parts(self.optimiser, optax.contrib.ScheduleFreeState):
            return optax.contrib.schedule_free_eval_params(state, self.params)
        return self.params


Review = Callable[[Descent, Descent, Scalar], Descent]


def _parts(state: optax.OptState, kind: type[Part]) -> list[Part]:
    leaves = jax.tree.leaves(state, is_leaf=lambda part: isinstance(part, kind))
    return [part for part in leaves if isinstance(part, kind)]


def clipped_adam(rate: optax.ScalarOrSchedule, steps: ScalarLike) -> optax.GradientTransformation:
    """The default optimiser. A rate that is not yet a schedule decays along a cosine."""

    def decayed(step: Array) -> Array:
        done = jnp.asarray(step / jnp.maximum(steps, 1), jnp.result_type(rate))
        return rate * jnp.cos(jnp.pi / 2 * done) ** 2

    schedule = rate if callable(rate) else decayed
    return optax.chain(optax.clip_by_global_norm(MAX_GRADIENT_NORM), optax.adam(schedule))


def warmed_up(rate: ScalarLike, steps: ScalarLike) -> optax.Schedule:
    """A float32 rate that rises over a twentieth of the steps, and falls to 0 along a cosine."""

    def schedule(step: Array) -> Array:
        done = (step + 1).astype(jnp.float32) / steps
        return rate * jnp.minimum(WARM_UP_PARTS * done, 1) * jnp.cos(jnp.pi / 2 * done) ** 2

    return schedule  # type: ignore[return-value]


def begin(optimiser: optax.GradientTransformation, params: PyTree, notes: PyTree = None) -> Descent:
    if not hasattr(optimiser, "update"):
        raise ReluodeError(f"the optimiser must be one like optax.adam(0.01), not {optimiser!r}")
    state = optimiser.init(params)
    for name, kind in {"lookahead": optax.LookaheadState, "sam": optax.contrib.SAMState}.items():
        if _parts(state, kind):
            raise ReluodeError(f"optax's {name} needs a loop of its own: write one on adjoint_grad")
    for part in _parts(state, optax.contrib.ScheduleFreeState):
        if len(jax.tree.leaves(part.z)) != len(jax.tree.leaves(params)):
            raise ReluodeError("optax's schedule_free must act on all of the parameters")
    return Descent(params, state, jnp.zeros((), jnp.int32), notes)


def descend(
    optimiser: optax.GradientTransformation,
    value_and_grad: ValueAndGrad,
    state: Descent,
    steps: int,
    *,
    review: Review | None = None,
    stop: Int[Array, ""] | None = None,
) -> tuple[Descent, Float[Array, " steps"]]:
    """The state after so many steps, and the objective before each.

    `review(before, after, objective)` chooses the state that follows each step, so it can reject
    the step or take notes. A traced `stop` ends the loop sooner, and leaves zeros for the rest.
    """
    step = stepper(optimiser, value_and_grad, review)
    return scan_to(lambda state, _: step(state), state, jnp.arange(steps), stop)


def stepper(
    optimiser: optax.GradientTransformation, value_and_grad: ValueAndGrad, review: Review | None
) -> Callable[[Descent], tuple[Descent, Scalar]]:
    """One step of `descend`, which gives the next state and the objective before it."""
    update = optax.with_extra_args_support(optimiser).update

    def step(state: Descent) -> tuple[Descent, Scalar]:
        # A line search differentiates the objective, and this rule gives it the hand gradient.
        @jax.custom_jvp
        def objective(params: PyTree) -> Scalar:
            return value_and_grad(params, state.step)[0]

        @objective.defjvp
        def jvp(primals: tuple[PyTree], tangents: tuple[PyTree]) -> tuple[Scalar, Scalar]:
            value, grad = value_and_grad(*primals, state.step)
            return value, optax.tree.vdot(grad, *tangents)

        value, grad = value_and_grad(state.params, state.step)
        updates, inner = update(
            grad, state.optimiser, state.params, value=value, grad=grad, value_fn=objective
        )
        params = optax.apply_updates(state.params, updates)
        moved = Descent(params, inner, state.step + 1, state.notes)
        if review is not None:
            moved = review(state, moved, value)
        return moved, value

    return step
