"""The search for few layers: populations of chains of neurons, trained, pruned and bred.

One ReLU neuron's flow is x ↦ x + g σ(a·x + b), for any gain g with a·g > −1. The search moves
g itself, which needs no exponential, and converts to the speed w at the end. A chain is an array
with a row (g, a, b) for each layer, and a population stacks chains along a last axis.
"""

import itertools
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from reluode._backend.devices import idle_cores, thread_pool
from reluode._base.labels import strip_bounds
from reluode._base.scales import Units
from reluode._base.special import logrel
from reluode.construct.job import Job
from reluode.control import Control
from reluode.models.classifier import Classifier
from reluode.training.descent import Scalar, begin, descend
from reluode.training.units import STRIPS, bridged, conjugate, unit_layers
from reluode.verify.certificate import certify

MAX_DEPTH = 48
STEPS = 300  # A generation takes this many steps of Adam.
RATE = 0.05
MARGIN = 0.02  # A chain with this margin, in standard units, counts as a solution.
SQUEEZE = 0.05  # No layer contracts by more than this factor, 1 + a·g.
WORK = 2**14  # The states of a population hold about this many numbers.
POPULATIONS = 2  # A search that counts generations has this many, whatever the number of cores.

Chain = Float[np.ndarray, "depth 2*d+1"]
Chains = Float[Array, "layers 2*d+1 members"]
States = Float[Array, "d N members"]


def search(job: Job, deadline: float, generations: int | None = None) -> None:
    """Replace the job's control by ever shorter certified ones, until the deadline. With a number
    of `generations` there is no deadline, and the result depends on the job alone."""
    job.result()  # This raises unless there is a construction to improve on.
    problem = job.problem
    threads = min(idle_cores(None), 8)
    found = [job.best]
    n, d = problem.x.shape
    if n > 2 * MAX_DEPTH * d or n * d > 50 * WORK:
        return  # So few layers cannot sort so many points.
    populations = [_Population(job, k) for k in range(POPULATIONS if generations else threads)]
    with thread_pool(threads) as pool:
        for _ in range(generations) if generations else itertools.count():
            if populations[0].most_layers < 1 or (not generations and time.monotonic() > deadline):
                break
            solutions = list(pool.map(_Population.train, populations))
            for population, controls in zip(populations, solutions, strict=True):
                won = any(c.layers < job.fewest and job.offer("search", c) for c in controls)
                found += [job.best] * won
                population.breed(won, len(found) > 1)
    # A proof costs more than the replay that `offer` makes, so only the shortest gets one.
    labels = tuple(range(len(problem.labels)))
    for job.best in found[:0:-1]:
        if certify(Classifier(job.result().control, labels), *problem.to_verify[:2]).proved:
            return
    job.best = found[0]


class _Population:
    """Chains of one depth, in standard units, with their own stream of random numbers."""

    def __init__(self, job: Job, stream: int) -> None:
        self.job = job
        self.rng = np.random.default_rng([job.seed, stream])
        x = job.problem.x
        count = len(job.problem.labels)
        self.source, self.target = _units(x, count)
        self.z = self.source.standard(x)
        bounds = strip_bounds(job.problem.classes, count)
        self.bounds = [np.clip(v, -1e30, 1e30).astype(np.float32)[:, None] for v in bounds]
        self.overhead = self.control_of(self.fresh(1)).layers - 1
        self.shape = self.most_layers  # Every depth is padded to this one, and shares a program.
        self.depth = max(round(0.8 * len(x) / x.shape[1]), 2)
        self.stale = 0
        self.size = int(np.clip(WORK // x.size // 8 * 8, 8, 32))
        self.chains = [self.fresh(0)] * self.size

    @property
    def most_layers(self) -> int:
        """The greatest depth that would still improve on the job's control."""
        return min(int(self.job.fewest) - 1 - self.overhead, MAX_DEPTH)

    def fresh(self, depth: int) -> Chain:
        """Layers that move little, with hyperplanes through points of the data."""
        n, d = self.z.shape
        rng = self.rng
        a = rng.normal(size=(depth, d)) / np.sqrt(d)
        b = -(a * self.z[rng.integers(n, size=depth)]).sum(1)
        return np.c_[0.05 * rng.normal(size=a.shape), a, b]

    def control_of(self, chain: Chain) -> Control:
        g, a, b = np.split(chain.astype(float), [self.z.shape[1], -1], 1)
        w = g * logrel(-(a * g).sum(1, keepdims=True))
        control = conjugate(Control.neurons(w, a, b[:, 0], 1.0), self.target)
        if (opening := unit_layers(self.source, self.target, control)) is not None:
            control = opening.concatenate(control)
        return control.rescale(self.job.horizon).pad(width=self.job.width)

    def train(self) -> list[Control]:
        """Train every chain and keep the best quarter. Returns up to three that sort the points."""
        self.depth = depth = min(self.depth, self.most_layers)
        chains = np.stack([self._resized(chain) for chain in self.chains], -1)
        chains = np.pad(chains, ((0, self.shape - depth), (0, 0), (0, 0)))
        rates = RATE * np.exp(self.rng.uniform(-1.5, 1, self.size))
        arrays = (v.astype(np.float32) for v in (chains, self.z, rates))
        chains, losses, margins = jax.device_get(_generation(*arrays, *self.bounds, depth))
        order = [i for i in np.argsort(losses) if np.isfinite(losses[i])]
        self.chains = [chains[:depth, :, i] for i in order[: self.size // 4]]
        solved = [i for i in order if margins[i] > MARGIN]
        return [self.control_of(chains[:depth, :, i]) for i in solved[:3]]

    def breed(self, won: bool, solved: bool) -> None:
        """Fill the population with children. Until a search has `solved`, its chains also grow."""
        self.stale = 0 if won else self.stale + 1
        if not solved and self.stale % 4 == 3:
            self.depth += 1 + self.depth // 4
        if not self.chains or self.stale % 25 == 24:
            self.chains = [self.fresh(0)] * self.size
        # A child loses a layer, which `_resized` replaces by a fresh one unless the depth fell.
        parents = itertools.islice(itertools.cycle(self.chains), self.size - len(self.chains))
        self.chains = self.chains + [np.delete(p, self.rng.integers(len(p)), 0) for p in parents]

    def _resized(self, chain: Chain) -> Chain:
        """The chain at the population's depth, with layers added or dropped at random places."""
        places = self.rng.integers(len(chain) + 1, size=max(self.depth - len(chain), 0))
        chain = np.insert(chain, places, self.fresh(len(places)), 0)
        return chain[np.sort(self.rng.permutation(len(chain))[: self.depth])]


def _units(x: Float[np.ndarray, "N d"], classes: int) -> tuple[Units, Units]:
    """The units of the initial and of the final states."""
    source = Units.of(x)
    if classes > 2:
        return bridged(source, STRIPS)
    # Two strips meet only at x¹ = 1, so any scale about that point keeps them. The points need
    # one layer to shift them there, and only if they lie far from it.
    centre = source.centre.copy()
    scale = source.scale
    far = abs(centre[0] - 1) > 3 * scale[0]
    centre[0] = 1
    target = Units(centre - scale[0] * np.eye(1, len(scale))[0], scale)
    return Units(target.centre + source.centre - centre, scale) if far else target, target


def _forward(chains: Chains, x: States, depth: Array) -> tuple[States, Array]:
    """The final states, and the states before each layer."""

    def layer(k: Array, carry: tuple[States, Array]) -> tuple[States, Array]:
        x, tape = carry
        g, a, b = _parts(chains[k])
        return x + g * jax.nn.relu((a * x).sum(0, keepdims=True) + b), tape.at[k].set(x)

    return jax.lax.fori_loop(0, depth, layer, (x, jnp.zeros((len(chains), *x.shape), x.dtype)))


def _parts(row: Float[Array, "2*d+1 members"]) -> list[Array]:
    return jnp.split(row[:, None], [len(row) // 2, len(row) - 1])


@jax.jit
def _generation(
    chains: Chains, z: Array, rates: Array, lower: Array, upper: Array, depth: Array
) -> tuple[Chains, Array, Array]:
    """Train every chain at its own rate, and return them with their losses and least margins."""
    start = jnp.broadcast_to(z.T[:, :, None], (*z.T.shape, len(rates)))
    d = z.shape[1]

    def losses(x1: Array) -> Array:
        return (jax.nn.softplus(4 * (lower - x1)) + jax.nn.softplus(4 * (x1 - upper))).mean(0)

    def value_and_grad(chains: Chains, _: Array) -> tuple[Scalar, Chains]:
        def retreat(j: Array, carry: tuple[States, Chains]) -> tuple[States, Chains]:
            p, gradient = carry
            k = depth - 1 - j
            g, a, b = _parts(chains[k])
            x = tape[k]
            s = jax.nn.relu((a * x).sum(0, keepdims=True) + b)
            q = jnp.where(s > 0, (g * p).sum(0, keepdims=True), 0)
            return p + a * q, gradient.at[k].set(jnp.concatenate([p * s, x * q, q]).sum(1))

        end, tape = _forward(chains, start, depth)
        value, pull = jax.value_and_grad(lambda x1: losses(x1).sum())(end[0])
        costate = jnp.zeros_like(end).at[0].set(pull)
        return value, jax.lax.fori_loop(0, depth, retreat, (costate, jnp.zeros_like(chains)))[1]

    def projected(update: Chains, chains: Chains) -> Chains:
        """The step at each chain's own rate, with g moved back to where no layer folds."""
        update *= -rates[None, None]
        g, a, _ = jnp.split(chains + update, [d, 2 * d], 1)
        fold = jnp.minimum((a * g).sum(1, keepdims=True) + 1 - SQUEEZE, 0)
        return update.at[:, :d].add(-fold * a / ((a * a).sum(1, keepdims=True) + 1e-12))

    optimiser = optax.chain(
        optax.scale_by_adam(b2=0.99),
        optax.scale_by_schedule(lambda step: jnp.minimum(step / 20, 1.05 - step / STEPS)),
        optax.stateless(projected),
    )
    chains = descend(optimiser, value_and_grad, begin(optimiser, chains), STEPS)[0].params
    x1 = _forward(chains, start, depth)[0][0]
    return chains, losses(x1), jnp.minimum(x1 - lower, upper - x1).min(0)
