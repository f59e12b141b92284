"""Programs compiled as one kernel give what ordinary ones do."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from oracles import python

from reluode import Control, Euler, Exact, Objective, adjoint_grad, optimise
from reluode._backend import embedding, kernels
from reluode.gradients import adjoint

cpu_only = pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU fuses")


def problem(n, d, width, depth):
    rng = np.random.default_rng([n, d, width, depth])
    w, a = rng.normal(size=(2, depth, width, d)) / width**0.5
    control = Control.neurons(w, a, rng.normal(size=(depth, width)), scheme="euler")
    return control, rng.normal(size=(n, d)), rng.integers(2, size=n)


@pytest.mark.parametrize(
    "shape", [(1, 1, 1, 1), (77, 2, 8, 20), (1025, 4, 64, 3), (200_001, 3, 5, 2)], ids=str
)
def test_one_kernel_agrees_with_autodiff(shape):
    control, x, y = problem(*shape)
    fused = adjoint_grad(control, x, y)
    expected = jax.value_and_grad(Objective())(control, x, y)
    for ours, theirs in zip(*map(jax.tree.leaves, (fused, expected)), strict=True):
        assert_allclose(ours, theirs, rtol=0, atol=1e-12 * np.abs(theirs).max())


@cpu_only
def test_a_small_gradient_really_is_one_kernel():
    control, x, y = problem(77, 2, 8, 20)
    adjoint_grad(control, x, y)
    fused = kernels.compiled(adjoint.value_and_grad, Euler(), None, small=True)
    lowered = fused.program.lower(control, Objective().batch(control, x, y), Objective())
    entry = lowered.compile().as_text().split("ENTRY")[1]
    assert "xla_cpu_small_call" in entry and " while(" not in entry


@pytest.mark.parametrize("function", [jnp.sort, jnp.linalg.inv, lambda x: x @ x])
def test_what_needs_a_library_is_not_fused(function):
    x = np.random.default_rng(0).normal(size=(40, 40))
    assert not kernels.fits_one_kernel(jax.make_jaxpr(function)(x).jaxpr)
    assert_allclose(kernels.compiled(function, small=True)(x), function(x), atol=1e-12)


@cpu_only
def test_a_kernel_that_the_compiler_refuses_compiles_as_usual(monkeypatch, caplog):
    monkeypatch.setattr(kernels, "fits_one_kernel", lambda _: True)
    fused = kernels.compiled(lambda x, i: x.at[i].add(x[:3]), small=True)
    assert fused(np.arange(4.0), np.array([3, 3, 0])).tolist() == [2, 1, 2, 4]
    assert fused.program is fused.plain and "XLA refused the options" in caplog.text


@cpu_only
def test_an_error_at_run_time_is_not_taken_for_the_compilers(caplog):
    calls = []

    def fail(x):
        calls.append(x)
        raise RuntimeError("the user's own fault")

    program = kernels.compiled(lambda x: jax.pure_callback(fail, np.ones(2), x), small=True)
    with pytest.raises(Exception, match="the user's own fault"):
        program(np.ones(2)).block_until_ready()
    assert len(calls) == 1 and program.program is not program.plain
    assert "XLA refused" not in caplog.text


@pytest.mark.slow
def test_inside_transformations_and_without_jit():
    control, x, y = problem(9, 2, 3, 2)
    gradient = functools.partial(adjoint_grad, control, x, y)
    with jax.disable_jit():
        unjitted = gradient()
    for other in (jax.jit(gradient)(), unjitted):
        assert_allclose(other[1].a, gradient()[1].a, rtol=1e-12)


def assert_same(ours, theirs):
    for got, expected in zip(*map(jax.tree.leaves, (ours, theirs)), strict=True):
        assert_allclose(got, expected, rtol=0, atol=1e-12 * np.abs(expected).max())


@cpu_only
def test_a_small_gradient_is_one_kernel_inside_the_callers_jit_and_vmap():
    """The caller closes over some inputs, repeats one, and drops most of the results."""
    control, x, y = problem(77, 2, 8, 20)

    def tied(w):
        return control.replace(params=control.params | {"w": w, "a": w})

    ws = jnp.stack([control.w, control.a], 1)
    program = jax.jit(jax.vmap(lambda w: adjoint_grad(tied(w), x, y)[1].b, 1)).lower(ws).compile()
    entry = program.as_text().split("ENTRY")[1]
    assert "xla_cpu_small_call" in entry and " while(" not in entry
    expected = [jax.grad(Objective())(tied(w), x, y).b for w in (control.w, control.a)]
    assert_same(list(program(ws)), expected)


def test_the_gradient_has_derivatives_of_its_own():
    control, x, y = problem(9, 2, 3, 2)
    ours, theirs = (
        jax.jit(jax.grad(lambda x, gradient=gradient: gradient(control, x, y)[1].w.sum()))(x)
        for gradient in (adjoint_grad, jax.value_and_grad(Objective()))
    )
    assert_same(ours, theirs)


def test_a_vmapped_descent_takes_the_steps_of_autodiff():
    (control, x, y), rates = problem(9, 2, 3, 2), jnp.array([0.1, 0.2, 0.3])
    ends = jax.vmap(lambda r: optimise(control, x, y, optimiser=optax.sgd(r), steps=1)[0].w)(rates)
    assert_same(
        ends, control.w - rates[:, None, None, None] * jax.grad(Objective())(control, x, y).w
    )


@cpu_only
def test_an_embedded_kernel_that_the_compiler_refuses_compiles_as_usual(monkeypatch):
    monkeypatch.setattr(embedding, "fits_one_kernel", lambda _: True)
    program = jax.jit(lambda x, i: embedding.embedded(lambda: x.at[i].add(x[:3])))
    assert program(np.arange(4.0), np.array([3, 3, 0])).tolist() == [2, 1, 2, 4]


@pytest.mark.parametrize(
    "form", [kernels.LoopForm(4, True), kernels.LoopForm(5, False), kernels.LoopForm(1, False)]
)
@pytest.mark.slow
def test_every_form_of_the_loops_agrees_with_autodiff(form, monkeypatch):
    """The first is the form that an accelerator uses."""
    monkeypatch.setattr(adjoint, "loop_form", lambda *_: form)
    (control, x, y), objective = problem(9, 2, 1, 5), Objective(running=0.3)
    ours = jax.jit(lambda c, batch: adjoint.value_and_grad(Exact(), None, c, batch, objective))
    expected = jax.jit(jax.value_and_grad(lambda c: objective(c, x, y, Exact())))
    assert_same(ours(control, objective.batch(control, x, y)), expected(control))


def test_a_wide_gradient_in_parts_and_chunks_agrees_with_autodiff():
    control, x, y = problem(1203, 40, 100, 2)
    assert_same(
        adjoint_grad(control, x, y), jax.jit(jax.value_and_grad(Objective()))(control, x, y)
    )


def test_threads_keep_a_precision_that_a_context_set():
    script = (
        "import jax, numpy as np, reluode\n"
        "with jax.enable_x64():\n"
        "    w, x = np.full((16, 8, 2), 0.1), np.ones((40000, 2))\n"
        "    control = reluode.Control.neurons(w, w, w[..., 0], scheme='euler')\n"
        "    print(reluode.adjoint_grad(control, x, x[:, 0])[0].dtype)"
    )
    assert python("-c", script).strip() == "float64"
