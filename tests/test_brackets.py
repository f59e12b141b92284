import itertools

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
import scipy.linalg
import sympy
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import reluode
from reluode import (
    Control,
    Diffrax,
    Euler,
    Exact,
    ReluodeError,
    VectorFields,
    five_fields,
    flow,
    lie,
    lie_bracket,
    polynomial_fields,
)
from reluode.lie import series
from reluode.lie.balls.enclosures import Enclosure, expand
from reluode.lie.balls.proof import enclose_words, independent
from reluode.lie.numerical.taylor import taylor

POINTS = np.random.default_rng(0).uniform(-1, 1, (3, 2))


def test_sign_convention():
    u, v = polynomial_fields(["x, -y", "x^2 + y^2, -x*y"])
    x, y = POINTS.T
    assert_allclose(jax.jit(jax.vmap(lie_bracket(u, v)))(POINTS), np.c_[x**2 - 3 * y**2, -x * y])


def test_brackets_agree_with_sympy():
    x = sympy.symbols("x y")
    symbolic = [
        sympy.Matrix([sympy.sin(x[1]), x[0] * x[1]]),
        sympy.Matrix([sympy.tanh(x[0] - x[1]), sympy.exp(x[0])]),
    ]
    fields = [sympy.lambdify([x], list(v), "jax") for v in symbolic]

    def by_sympy(word):
        if not isinstance(word, tuple):
            return symbolic[word]
        u, v = map(by_sympy, word)
        return v.jacobian(x) * u - u.jacobian(x) * v

    words = lie.lyndon_words(2, 4)
    truth = np.array([sympy.lambdify(x, list(by_sympy(word)))(*POINTS.T) for word in words]).mT
    assert_allclose(jax.jit(lambda p: lie.bracket_values(fields, p, 4))(POINTS), truth, atol=1e-12)
    nested = jax.jit(
        jax.vmap(lambda p: jnp.stack([lie.bracket_field(fields, w)(p) for w in words]), out_axes=1)
    )
    assert_allclose(nested(POINTS), truth, atol=1e-12)


@jax.jit
def identities(key):
    u, v, w = reluode.random_neural_fields(key, 3, 3)
    x = jax.random.normal(jax.random.fold_in(key, 9), (3,))
    cyclic = [lie_bracket(a, lie_bracket(b, c))(x) for a, b, c in ((u, v, w), (v, w, u), (w, u, v))]
    return lie_bracket(u, v)(x), lie_bracket(v, u)(x), jnp.stack(cyclic)


@settings(max_examples=30)
@given(st.integers(0, 2**31))
@pytest.mark.slow
def test_antisymmetry_and_jacobi(seed):
    uv, vu, cyclic = identities(jax.random.key(seed))
    assert_allclose(uv, -vu, atol=1e-13)
    assert np.abs(cyclic.sum(0)).max() <= 1e-13 * np.abs(cyclic).max()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jax.nn.softplus(x[::-1] - 0.2) * jax.nn.relu(x[0] + 2),
        lambda x: jnp.arctan(x * x[0]) / (2 + x[1] ** 3),
        lambda x: jnp.sqrt(x @ x + 1) * jnp.array([[1.0, 2], [3, 4]]) @ jax.nn.sigmoid(x),
        lambda x: jax.lax.scan(lambda z, _: (z * z[0] + 1, None), x, length=2)[0],
        lambda x: jnp.where(x > 0, (x + 2) ** 1.5, jnp.square(x)).at[0].add(jnp.cos(x[1])),
    ],
)
def test_taylor_series_are_nested_derivatives(function):
    x, derivatives = jnp.array([0.4, -0.3]), [function]
    for _ in range(3):
        derivatives.append(jax.jacfwd(derivatives[-1]))
    tensors = jax.jit(lambda x: [d(x) for d in derivatives])(x)
    truth = [
        tensors[i + j][(..., *[0] * i, *[1] * j)] / scipy.special.factorial([i, j]).prod()
        for i, j in series.exponents(2, 3)
    ]
    assert_allclose(jax.jit(lambda x: taylor(function, x, 3))(x), truth, atol=1e-13)


@pytest.mark.parametrize("q", [1, 2, 3])
def test_lyndon_words_and_witt_by_enumeration(q):
    def letters(word):
        return letters(word[0]) + letters(word[1]) if isinstance(word, tuple) else (word,)

    levels = [
        [
            w
            for w in itertools.product(range(q), repeat=n)
            if all(w < w[k:] + w[:k] for k in range(1, n))
        ]
        for n in range(1, 8)
    ]
    assert [letters(word) for word in lie.lyndon_words(q, 7)] == sum(levels, [])
    assert [lie.witt(q, n) for n in range(1, 8)] == list(map(len, levels))
    assert lie.bracket_name(((0, 1), (0, (1, 2)))) == "[[V1, V2], [V1, [V2, V3]]]"


def test_the_five_fields_and_their_cutoff():
    x = np.array([0.2, -0.5, 0.7])
    truth = [[-0.5, 0.7, 0], [0, 0.2, -1.0], [0, 0, 1], [0.49, 0, 0], 0.7 * x]
    assert_allclose(five_fields(3).values(x), truth)
    bounded = five_fields(3, cutoff=1.0)
    assert_allclose(bounded.values(x), truth)
    assert not bounded.values(3 * x).any() and 0 < bounded[2](1.8 * x)[2] < 1
    assert_allclose(lie.stacked(five_fields(3), 2)[4](np.tile(x, 2)), np.tile(0.7 * x, 2))
    assert_allclose(reluode.two_fields(3).values(x), [[1, 0, 0], [0.343, 0.008, -0.125 + 0.49]])


@pytest.mark.parametrize("m", [2, 4])
def test_closed_form_flows(m):
    rng = np.random.default_rng(m)
    control, x = (
        Control.affine(five_fields(m), np.tile(np.eye(5), (2, 1)) * rng.normal(size=(10, 1))),
        rng.normal(size=(4, m)),
    )
    assert_allclose(flow(control, x, Exact()), flow(control, x, Diffrax()), atol=1e-8)
    assert_allclose(flow(control.reverse(), flow(control, x)), x, atol=1e-13)
    assert np.isnan(flow(Control.affine(five_fields(m), [[0, 0, 0, 0, 2.0]]), np.ones(m))).all()
    with pytest.raises(ReluodeError, match="mixes fields"):
        flow(Control.affine(five_fields(m), np.ones((1, 5))), x, Exact())


def test_affine_systems_share_the_adjoint_and_training():
    fields, u = (
        reluode.random_tanh_fields(jax.random.key(0), 2),
        np.random.default_rng(0).normal(size=(6, 5)),
    )
    control, objective = (
        Control.affine(fields, u, scheme="euler"),
        reluode.Objective(reluode.Squared(), 0.3, 0.1),
    )
    check = reluode.check_gradient(control, POINTS, -POINTS, objective, Euler())
    assert check.passed and check.max_relative_error < 1e-12
    goal = flow(Control.affine(fields, u + 0.5, scheme="euler"), POINTS)
    assert reluode.train(POINTS, goal, start=control, loss="squared", steps=500).loss < 1e-5


def test_every_family_saves_and_loads(tmp_path):
    key, own = jax.random.key(0), VectorFields((jnp.sin, jnp.cos), 2)
    random = (
        reluode.random_polynomial_fields,
        reluode.random_neural_fields,
        reluode.random_tanh_fields,
    )
    for fields in (
        five_fields(2),
        five_fields(2, 0.5),
        reluode.two_fields(2),
        *(f(key, 2) for f in random),
        own,
    ):
        reluode.save(tmp_path / "c.npz", Control.affine(fields, np.ones((2, len(fields)))))
        loaded = reluode.load(tmp_path / "c.npz", own if fields is own else None)
        assert (loaded.field.values(POINTS[0]) == fields.values(POINTS[0])).all()
    with pytest.raises(ReluodeError, match="fields="):
        reluode.load(tmp_path / "c.npz")


@pytest.mark.slow
def test_first_variation_and_its_bound():
    a = np.array([[0.0, 1], [-2, 0]])
    linear = lie.first_variation(Control.affine(five_fields(2), [[1, -2, 0, 0, 0]]), POINTS[0])
    assert_allclose(linear.jacobian, scipy.linalg.expm(a), atol=1e-9)
    assert_allclose(linear.bound, np.exp(2))
    control = Control.affine(five_fields(2), np.random.default_rng(0).normal(size=(4, 5)))
    variation = lie.first_variation(control, POINTS)
    assert_allclose(
        variation.jacobian, jax.vmap(jax.jacfwd(lambda x: flow(control, x)))(POINTS), atol=1e-8
    )
    assert (np.linalg.norm(variation.jacobian, 2, axis=(1, 2)) <= variation.bound).all()


@pytest.mark.parametrize("size", [0, 1e-12, 1e-6, 1, 1e12])
def test_first_variation_at_a_rest_point_and_in_any_units(size):
    # This is a full turn, and then a contraction of x¹ by e⁻¹⁰.
    control = Control.affine(polynomial_fields(["-y, x", "x, 0"]), [[2 * np.pi, 0], [0, -10]], 1.0)
    end, jacobian, bound = lie.first_variation(control, size * np.ones(2))
    assert_allclose(end, size * np.array([np.exp(-10), 1]), rtol=1e-8)
    assert_allclose(jacobian / np.array([[np.exp(-10)], [1]]), np.eye(2), atol=1e-8)
    assert_allclose(bound, np.exp(2 * np.pi + 10), rtol=1e-8)


def linear_square():
    """Two linear fields, and the matrix of their commutator for time 3."""
    a, b = np.array([[0.0, -1], [1, 0]]), np.array([[1.0, 1], [0, -1]])
    u, v = polynomial_fields(["-y, x", "x + y, -y"])
    return u, v, np.linalg.multi_dot([scipy.linalg.expm(3 * m) for m in (-b, -a, b, a)])


@pytest.mark.slow
def test_commutator_at_a_rest_point_and_in_any_units():
    u, v, matrix = linear_square()
    for size in (1e-15, 1e-9, 1, 1e12):
        x = size * POINTS[0]
        assert_allclose(lie.commutator(u, v, x, 3.0), matrix @ x, rtol=1e-10)
        assert lie.commutator_order(u, v, x)[0] == pytest.approx(3, abs=0.05)
    assert lie.commutator_order(u, v, np.zeros(2))[0] == np.inf


@pytest.mark.slow
def test_the_commutator_has_the_right_derivative_at_a_rest_point():
    u, v, matrix = linear_square()
    assert_allclose(jax.jacfwd(lambda x: lie.commutator(u, v, x, 3.0))(np.zeros(2)), matrix, 1e-9)


@pytest.mark.slow
def test_commutator():
    fields = five_fields(2)
    assert lie.commutator_order(fields[1], fields[3], POINTS[0])[0] == pytest.approx(3, abs=0.05)
    assert_allclose(
        lie.commutator(fields[2], fields[0], POINTS, 0.5), POINTS + [0.25, 0], atol=1e-13
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("sin(x), 0", "not a polynomial"),
        ("2x, 0", r"with \*"),
        ("x3, 0", "x1 to x2"),
        ("1/x, 0", "not a polynomial"),
        ("(x^99)^99, 0", "degree"),
        ("1/0, 0", "not a polynomial"),
        ("1/(x - x), 0", "not a polynomial"),
        ("(x + y + 1)^70, 0", "2000 terms"),
        ("1e999^9, 0", "range of floats"),
    ],
)
def test_unreadable_polynomials(text, cause):
    with pytest.raises(ReluodeError, match=cause):
        polynomial_fields([text])


def test_written_polynomials_agree_with_sympy():
    texts = ["(x - 0.1*y)^3/7 - x^3/7", "1e-3 - (-y)/(2*3) + 0*x"]
    for text, terms in zip(texts, polynomial_fields([texts])[0].components, strict=True):
        truth = sympy.Poly(sympy.sympify(text, rational=True), *sympy.symbols("x y"))
        assert {e: sympy.Rational(c) for e, c in terms} == truth.as_dict()


@pytest.mark.parametrize(
    "formula",
    [
        "sin(x*y) / (2 + cos(x))",
        "tanh(3*x - y) * exp(y)",
        "tan(x) * sqrt(1 + y**2) + atan(x*y)",
        "log(2 + x) * cosh(y) - sinh(x)**3",
        "(2 + x)**y + acos(x) * asin(y)",
    ],
)
def test_ball_series_enclose_the_true_coefficients(formula):
    formula = sympy.sympify(formula)

    def field(x):
        return jnp.stack([sympy.lambdify("x, y", formula, "jax")(*x), 0])

    f, radius = sympy.lambdify("x, y", formula, "mpmath"), 2.0**-30
    for spread in (0, radius):
        balls = Enclosure(POINTS[:1], np.full((1, 2), spread))
        mid, radii = (part[:, 0, 0, 0] for part in expand([field], balls, [0, 1], 3))
        assert radii.max() < 1e-11 + 1e3 * spread
        with mpmath.workdps(40):
            for corner in {(spread, -spread), (spread, spread)}:
                at = [mpmath.mpf(v) + step for v, step in zip(POINTS[0], corner, strict=True)]
                for (i, j), c, r in zip(series.exponents(2, 3).tolist(), mid, radii, strict=True):
                    truth = mpmath.diff(f, at, (i, j)) / mpmath.factorial(i) / mpmath.factorial(j)
                    assert abs(truth - c) <= r


def test_ball_series_follow_the_smooth_side_of_a_kink_and_refuse_the_kink():
    def field(x):
        return jnp.abs(x) * jax.nn.relu(x + 2) + jnp.where((x > -2) & (x < 0), x**2, 1 / (x + 3))

    x = np.array([[-1.0], [1.0], [0.0]])
    mid, radius = (part[:, 0, 0].T for part in expand([field], Enclosure(x, 0 * x), [0], 2))
    assert (np.abs(mid[:2] - [[2, -2, 0], [3.25, 4 - 1 / 16, 1 + 1 / 64]]) <= radius[:2]).all()
    assert np.isnan(radius[2]).all()


def test_a_singular_matrix_is_never_proved_independent():
    rng = np.random.default_rng(0)
    for _ in range(100):
        rows, columns = sorted(rng.integers(2, 9, 2), reverse=True)
        singular = rng.integers(-9, 9, (rows, columns - 1)) @ rng.integers(
            -9, 9, (columns - 1, columns)
        )
        size, shift = 10.0 ** rng.integers(-10, -3), rng.uniform(-1, 1, singular.shape)
        units = 2.0 ** np.add.outer(rng.integers(-9, 9, rows), rng.integers(-60, 60, columns))
        mid = (singular + 0.99 * size * shift) * units
        assert not independent(Enclosure(mid, size * units))
        assert not independent(Enclosure(singular * units, 0 * units))
        assert independent(Enclosure(shift * units, 1e-9 * units))


def test_the_jacobi_identity_defeats_a_proof():
    x, fields = np.vstack([POINTS, -POINTS]), reluode.random_tanh_fields(0, 2, 3)
    jets = expand(fields.functions, Enclosure(x, 0 * x), [0, 1], 2)
    cyclic = [(0, 1, 2), (1, 2, 0), (2, 0, 1)]
    assert independent(enclose_words(jets, 2, cyclic[:2]))
    assert not independent(enclose_words(jets, 2, cyclic))
