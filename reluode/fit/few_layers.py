"""The search for few layers: populations of chains of neurons, trained, pruned and bred.

One ReLU neuron's flow is x ↦ x + g σ(a·x + b), for any gain g with a·g > −1. That is also one Euler
step of the neuron with w = g. So a chain is trained as a residual network, which needs no
exponential, and its gains are converted to speeds w at the end. A chain is an array with a row
(g, a, b) for each layer, and a population stacks chains along a first axis.
"""

import functools
import itertools
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from reluode._backend.devices import idle_cores, thread_pool
from reluode._base.labels import margins
from reluode._base.scales import Units
from reluode._base.special import logrel
from reluode.construct.job import Job
from reluode.control import Control
from reluode.flows import Euler, flow
from reluode.gradients import adjoint
from reluode.gradients.losses import Logistic
from reluode.gradients.objective import Batch, Objective
from reluode.models.classifier import Classifier
from reluode.training.descent import Scalar, begin, descend
from reluode.training.units import STRIPS, bridged, conjugate, unit_layers
from reluode.verify.certificate import certify

MAX_DEPTH = 48  # A deeper chain trains too slowly to be bred.
CAPACITY = 2  # By Cover's count, a hyperplane parts about this many points for each dimension.
WORK = 2**14  # The states of a population hold about this many numbers.
MAX_NUMBERS = 50 * WORK  # With more numbers in the data, one generation outlasts a usual budget.
MAX_THREADS = 8  # Each thread has a population, and a generation waits for the slowest of them.
POPULATIONS = 2  # A search that counts generations has this many, whatever the number of cores.
FAR = 3  # Points whose centre is this many units from the strips' edge are first shifted there.

# A population's size is a multiple of the first of these, so that few programs are compiled.
FEWEST_CHAINS = 8
MOST_CHAINS = 32
FIRST_DEPTH = 0.8  # The first chains have this share of N/d layers, as a layer can place d points.
FIRST_GAIN = 0.05  # A fresh layer has gains of this size, so it spoils little of what was learnt.
PARENTS = 1 / 4  # This share of a population, with the least losses, lives on.
OFFERS = 3  # An offer costs a replay, so a generation makes at most this many.
DEEPEN_AFTER = 4  # Until a first success, chains grow after this many generations without a gain.
DEEPENING = 1 / 4  # They then grow by one layer, and by this share of their depth.
RESTART_AFTER = 25  # After this many generations without a gain, a population starts afresh.
MARGIN = 0.02  # A chain with this margin, in standard units, counts as a solution.

STEPS = 300  # A generation takes this many steps of Adam.
RATE = 0.05  # This is the typical rate, in standard units.
LOG_RATES = (-1.5, 1)  # No rate suits all data, so each chain draws the log of a factor from these.
WARM_UP = 20  # The rate rises over this many steps, while Adam's moments are still poor.
DECAY_FROM = 1.05  # It then falls along a line from this factor, and so stays above 0.
SECOND_MOMENT = 0.99  # Adam's usual decay would remember for longer than a generation lasts.
SQUEEZE = 0.05  # No layer contracts by more than this factor, 1 + a·g.
TINY = 1e-12  # This keeps the normal a = 0 of a padding layer from dividing by 0.

Chain = Float[np.ndarray, "depth 2*d+1"]
PaddedChain = Float[Array, "layers 2*d+1"]


def search(job: Job, deadline: float, generations: int | None = None) -> None:
    """Replace the job's control by ever shorter certified ones, until the deadline. With a number
    of `generations` there is no deadline, and the result depends on the job alone."""
    job.result()  # This raises unless there is a construction to improve on.
    problem = job.problem
    n, d = problem.x.shape
    if n > CAPACITY * MAX_DEPTH * d or n * d > MAX_NUMBERS:
        return
    threads = min(idle_cores(None), MAX_THREADS)
    populations = [_Population(job, k) for k in range(POPULATIONS if generations else threads)]
    start = job.best
    improvements = []
    with thread_pool(threads) as pool:
        for _ in range(generations) if generations else itertools.count():
            late = not generations and time.monotonic() > deadline
            if late or populations[0].most_layers < 1:
                break
            solutions = list(pool.map(_Population.train, populations))
            for population, controls in zip(populations, solutions, strict=True):
                won = any(c.layers < job.fewest and job.offer("search", c) for c in controls)
                if won:
                    improvements.append(job.best)
                population.breed(won, solved=bool(improvements))
    # A proof costs more than the replay that `offer` makes, so only the shortest gets one.
    labels = tuple(range(len(problem.labels)))
    for candidate in reversed(improvements):
        job.best = candidate
        if certify(Classifier(job.result().control, labels), *problem.to_verify[:2]).proved:
            return
    job.best = start


class _Population:
    """Chains of one depth, in standard units, with their own stream of random numbers."""

    def __init__(self, job: Job, stream: int) -> None:
        self.job = job
        self.rng = np.random.default_rng([job.seed, stream])
        x = job.problem.x
        n, d = x.shape
        count = len(job.problem.labels)
        self.source, self.target = _units(x, count)
        self.z = self.source.standard(x)
        self.loss = Logistic(count)
        self.batch = Batch(self.z.astype(np.float32), job.problem.classes, None)  # type: ignore[arg-type]
        self.overhead = self.control_of(self.fresh(1)).layers - 1
        self.padded_depth = self.most_layers  # Every depth is padded to this, and shares a program.
        self.depth = max(round(FIRST_DEPTH * n / d), 2)
        self.stale = 0
        affordable = WORK // x.size // FEWEST_CHAINS * FEWEST_CHAINS
        self.size = int(np.clip(affordable, FEWEST_CHAINS, MOST_CHAINS))
        self.chains = [self.fresh(0)] * self.size

    @property
    def most_layers(self) -> int:
        """The greatest depth that would still improve on the job's control."""
        return min(int(self.job.fewest) - 1 - self.overhead, MAX_DEPTH)

    def fresh(self, depth: int) -> Chain:
        """Layers that move little, with hyperplanes through points of the data."""
        n, d = self.z.shape
        a = self.rng.normal(size=(depth, d)) / np.sqrt(d)
        b = -(a * self.z[self.rng.integers(n, size=depth)]).sum(1)
        g = FIRST_GAIN * self.rng.normal(size=a.shape)
        return np.c_[g, a, b]

    def control_of(self, chain: Chain) -> Control:
        """The control of an ODE whose flow is the chain, in the user's own units."""
        g, a, b = np.split(chain.astype(float), [self.z.shape[1], -1], 1)
        w = g * logrel(-(a * g).sum(1, keepdims=True))
        control = conjugate(Control.neurons(w, a, b[:, 0], 1.0), self.target)
        opening = unit_layers(self.source, self.target, control)
        if opening is not None:
            control = opening.concatenate(control)
        return control.rescale(self.job.horizon).pad(width=self.job.width)

    def train(self) -> list[Control]:
        """Train every chain and keep the parents. Returns the best few that sort the points."""
        self.depth = min(self.depth, self.most_layers)
        chains = np.stack([self._resized(chain) for chain in self.chains])
        padded = np.pad(chains, ((0, 0), (0, self.padded_depth - self.depth), (0, 0)))
        rates = RATE * np.exp(self.rng.uniform(*LOG_RATES, self.size))
        results = _generation(
            self.loss, self.batch, self.depth, padded.astype(np.float32), rates.astype(np.float32)
        )
        trained, losses, least_margins = jax.device_get(results)
        chains = trained[:, : self.depth]
        order = [i for i in np.argsort(losses) if np.isfinite(losses[i])]
        self.chains = [chains[i] for i in order[: int(PARENTS * self.size)]]
        solved = [i for i in order if least_margins[i] > MARGIN]
        return [self.control_of(chains[i]) for i in solved[:OFFERS]]

    def breed(self, won: bool, solved: bool) -> None:
        """Fill the population with children. Until a search has `solved`, its chains also grow."""
        self.stale = 0 if won else self.stale + 1
        if not solved and (self.stale + 1) % DEEPEN_AFTER == 0:
            self.depth += 1 + int(DEEPENING * self.depth)
        if not self.chains or (self.stale + 1) % RESTART_AFTER == 0:
            self.chains = [self.fresh(0)] * self.size
        # A child loses a layer, which `_resized` replaces by a fresh one unless the depth fell.
        parents = itertools.islice(itertools.cycle(self.chains), self.size - len(self.chains))
        children = [np.delete(parent, self.rng.integers(len(parent)), 0) for parent in parents]
        self.chains = self.chains + children

    def _resized(self, chain: Chain) -> Chain:
        """The chain at the population's depth, with layers added or dropped at random places."""
        places = self.rng.integers(len(chain) + 1, size=max(self.depth - len(chain), 0))
        chain = np.insert(chain, places, self.fresh(len(places)), 0)
        kept = self.rng.permutation(len(chain))[: self.depth]
        return chain[np.sort(kept)]


def _units(x: Float[np.ndarray, "N d"], classes: int) -> tuple[Units, Units]:
    """The units of the initial and of the final states."""
    source = Units.of(x)
    if classes > 2:
        return bridged(source, STRIPS)
    # Two strips meet only at x¹ = 1, so any scale about that point keeps them. The points need
    # one layer to shift them there, and only if they lie far from it.
    scale = source.scale
    on_edge = source.centre.copy()
    on_edge[0] = 1
    target = Units(on_edge - scale[0] * np.eye(1, len(scale))[0], scale)
    if abs(source.centre[0] - 1) > FAR * scale[0]:
        return Units(target.centre + source.centre - on_edge, scale), target
    return target, target


@functools.partial(jax.jit, static_argnums=0)
def _generation(
    loss: Logistic,
    batch: Batch,
    depth: Int[Array, ""],
    chains: Float[Array, "members layers 2*d+1"],
    rates: Float[Array, " members"],
) -> tuple[Array, Array, Array]:
    """Train every chain at its own rate, and return them with their losses and least margins."""

    def value_and_grad(chain: PaddedChain, _: Array) -> tuple[Scalar, PaddedChain]:
        value, gradient = adjoint.value_and_grad(
            Euler(), None, _residual_network(chain), batch, Objective(loss), depth
        )
        return value, jnp.hstack([gradient.w[:, 0], gradient.a[:, 0], gradient.b])

    def trained(chain: PaddedChain, rate: Scalar) -> tuple[PaddedChain, Scalar, Scalar]:
        optimiser = optax.chain(
            optax.scale_by_adam(b2=SECOND_MOMENT),
            optax.scale_by_schedule(_schedule),
            optax.stateless(lambda update, chain: _unfolded(-rate * update, chain)),
        )
        chain = descend(optimiser, value_and_grad, begin(optimiser, chain), STEPS)[0].params
        end = flow(_residual_network(chain), batch.x)
        least_margin = margins(end[:, 0], batch.y, loss.classes).min()
        return chain, loss.values(end.T, batch.y).mean(), least_margin

    return jax.vmap(trained)(chains, rates)


def _residual_network(chain: PaddedChain) -> Control:
    g, a, b = jnp.split(chain, [chain.shape[1] // 2, chain.shape[1] - 1], 1)
    return Control.neurons(g, a, b[:, 0], jnp.ones(len(chain), chain.dtype), scheme="euler")


def _schedule(step: Array) -> Array:
    return jnp.minimum(step / WARM_UP, DECAY_FROM - step / STEPS)


def _unfolded(update: PaddedChain, chain: PaddedChain) -> PaddedChain:
    """The update, with each g projected back onto the half-space 1 + a·g ≥ `SQUEEZE`."""
    d = chain.shape[1] // 2
    g, a, _ = jnp.split(chain + update, [d, 2 * d], 1)
    shortfall = jnp.minimum((a * g).sum(1, keepdims=True) + 1 - SQUEEZE, 0)
    return update.at[:, :d].add(-shortfall * a / ((a * a).sum(1, keepdims=True) + TINY))
