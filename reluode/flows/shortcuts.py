"""Taking a faster or more accurate route to a flow wherever the control's values allow one.

Whether they do is never stored on the control. JAX copies a pytree's static data to every tree
mapped from it, so a stored fact would outlive the optimiser's update that spoils it. It is worked
out from the values each time instead: on the host if they are known, and else by the program.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PyTree

from reluode.control import Control
from reluode.flows.derivatives import moves, partial_jvp

Route = Callable[[Any, Control, PyTree], PyTree]


class Shortcut(NamedTuple):
    """`fast` gives the same map as `general` where it applies. It has no derivative in the
    `constrained` parameters, among which may be the "durations", or none at all if they are None.
    Both routes take the `setting`."""

    fast: Route
    general: Route
    constrained: tuple[str, ...] | None
    setting: Hashable


@functools.partial(jax.jit, static_argnums=0)
def take(shortcut: Shortcut, applies: Bool[Array, ""], control: Control, x: PyTree) -> PyTree:
    return _guarded(shortcut, applies, control.free_durations(), x)


def _either(shortcut: Shortcut, applies: Bool[Array, ""], control: Control, x: PyTree) -> PyTree:
    # Under vmap both routes run, so the one that is not wanted is given no time to go wrong.
    def along(route: Route, wanted: Bool[Array, ""]) -> Callable[[], PyTree]:
        timed = control.replace(durations=jnp.where(wanted, control.durations, 0))
        return lambda: route(shortcut.setting, timed, x)

    return jax.lax.cond(applies, along(shortcut.fast, applies), along(shortcut.general, ~applies))


def _guarded_jvp(shortcut: Shortcut, primals: tuple, tangents: tuple) -> tuple[PyTree, PyTree]:
    names = shortcut.constrained
    changes = tangents[1].params | {"durations": tangents[1].free}
    if names is not None and not moves([changes[name] for name in names]):
        return partial_jvp(functools.partial(_either, shortcut), primals, tangents)
    general = functools.partial(shortcut.general, shortcut.setting)
    return _guarded(shortcut, *primals), partial_jvp(general, primals[1:], tangents[1:])[1]


_guarded = jax.custom_jvp(_either, nondiff_argnums=(0,))
_guarded.defjvp(_guarded_jvp, symbolic_zeros=True)
