"""What every model and result is: an immutable pytree, with one word for how the work ended."""

import abc

import equinox as eqx


class Module(eqx.Module):
    """An equinox module that equals only itself.

    `jax.jit` hashes the function that it is given. Equinox would hash a model by its arrays, which
    cannot be hashed, and `jax.jit(model)` would fail.
    """

    __hash__ = object.__hash__

    def __init_subclass__(cls) -> None:
        """A summary formats the leaves, which in a gradient or a filtered tree are no numbers."""
        super().__init_subclass__()
        if summary := vars(cls).get("__repr__"):

            def text(self: Module) -> str:
                try:
                    return summary(self)
                except (TypeError, ValueError):
                    return eqx.tree_pformat(self)

            cls.__repr__ = text  # type: ignore[method-assign, assignment]

    def __eq__(self, other: object) -> bool:
        return self is other


class Result(Module):
    """The answer of a construction, a search, a training run, a check or a proof."""

    @property
    @abc.abstractmethod
    def ok(self) -> bool:
        """Whether the stated goal was met, and checked on the stored numbers.

        A weaker fact, such as that the numbers are finite, takes a name of its own. Like every
        figure of a result, this says nothing about a copy whose arrays have been edited since.
        """
