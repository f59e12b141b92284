import itertools
import pickle
from decimal import Decimal
from fractions import Fraction

import flint
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import sympy
from oracles import cli, cli_json

import reluode
from reluode import ReluodeError, five_fields, hormander_rank, lie, polynomial_fields, systems
from reluode.lie.exact.echelon import BLOCK, Echelon
from reluode.lie.exact.rank import PRIMES


def points(n, m=2):
    return np.random.default_rng(n * m).uniform(-1, 1, (n, m))


@pytest.mark.parametrize("m", range(2, 7))
def test_five_fields_generate_all_quartic_fields(m):
    assert lie.generates_polynomials(five_fields(m), 4).verdict == "full"


def test_generation_is_not_claimed_falsely():
    closed = lie.generates_polynomials(five_fields(3).subset([0, 1, 2, 4]), 2)
    assert (closed.verdict, closed.found, closed.dimension, closed.ok) == (
        "deficient",
        15,
        30,
        False,
    )
    # Without V₅ all fields keep area: an infinite algebra that never holds x∂x.
    for limit in ({"max_degree": 12}, {"budget": 1e-30}):
        endless = lie.generates_polynomials(five_fields(2).subset(range(4)), 1, **limit)
        assert (endless.verdict, endless.dimension, bool(endless)) == ("undecided", 6, False)
        assert endless.found == (5 if "max_degree" in limit else 3)
    assert lie.generates_polynomials(reluode.two_fields(2), 3)


@pytest.mark.parametrize(("n", "m"), [(1, 2), (200, 2), (20, 5)])
def test_five_fields_have_full_rank(n, m):
    rank = hormander_rank(five_fields(m), points(n, m))
    assert (rank.verdict, rank.proved, rank.rank, len(rank.words)) == ("full", True, n * m, n * m)


@pytest.mark.parametrize("m", [2, 3, 4])
def test_two_fields_have_full_rank(m):
    assert hormander_rank(reluode.two_fields(m), points(20, m)).verdict == "full"


@pytest.mark.slow
@pytest.mark.parametrize("method", ["exact", "numerical"])
def test_growth_and_words_agree_with_nested_jacfwd(method):
    fields, x = five_fields(2), points(7)

    def rank_of(brackets):
        values = jax.jit(
            jax.vmap(lambda p: jnp.stack([lie.bracket_field(fields, b)(p) for b in brackets], 1))
        )(x)
        return np.linalg.matrix_rank(values.reshape(14, -1))

    rank = hormander_rank(fields, x, method)
    assert rank.growth[:3] == tuple(rank_of(lie.lyndon_words(5, n)) for n in (1, 2, 3))
    assert rank.rank == rank_of(rank.brackets) == len(rank.brackets) == 14
    assert rank.proved == (method == "exact")


@pytest.mark.slow
def test_three_methods_give_one_growth_vector():
    fields, x = reluode.random_polynomial_fields(jax.random.key(0), 2, 2), points(10)
    exact = hormander_rank(fields, x).growth
    assert hormander_rank(fields, x, "numerical").growth == exact
    assert tuple(jax.jit(lambda x: lie.rank_kernel(fields, x, len(exact)))(x).growth) == exact


@pytest.mark.parametrize("m", [2, 3, 4])
def test_deficient_systems(m):
    for kept, dimension in ([0, 1], m * m - 1), ([0, 1, 2, 4], m * m + 2 * m):
        fields = five_fields(m).subset(kept)
        rank = hormander_rank(fields, points(10, m))
        assert (rank.verdict, rank.proved, rank.rank) == ("deficient", True, dimension)
    twice = hormander_rank(five_fields(m), points(3, m)[[0, 1, 2, 1]])
    assert (twice.verdict, twice.rank, twice.equal_rows) == ("deficient", 3 * m, (1, 3))


def test_rounding_never_decides():
    close = np.vstack([points(5), points(5)[:1] + 1e-15])
    assert hormander_rank(five_fields(2), close).verdict == "full"
    assert hormander_rank(five_fields(2), close, "numerical").verdict == "undecided"
    # Nor may brackets that are nothing but rounding count as directions.
    disguised = [
        lambda x, v=v: v(x) * (jnp.sin(x[0]) ** 2 + jnp.cos(x[0]) ** 2)
        for v in five_fields(2).subset([0, 1])
    ]
    rank = hormander_rank(disguised, points(5))
    assert (rank.verdict, rank.rank) == ("undecided", 3)


LINEAR = polynomial_fields(["x1, 0", "x2, 0", "0, x1", "0, x2"])
TYPED = [[0.1, 0.3], [0.3, 0.9]]


@pytest.mark.parametrize(
    "x",
    [
        TYPED,
        np.float32(TYPED),
        jnp.float32(jnp.array(TYPED)),
        list(np.float32(TYPED)),
        np.array(TYPED).astype(str),
        np.char.mod("%.18e", TYPED),
        pd.DataFrame(TYPED).astype({0: np.float32}),
        [[0.100000000000001, 0.300000000000003], [0.300000000000001, 0.900000000000003]],
    ],
)
def test_a_proof_holds_for_the_points_as_typed(x):
    rank = hormander_rank(LINEAR, x)
    assert (rank.rank, rank.verdict, rank.proved, rank.ok) == (2, "undecided", False, False)
    assert "decimals" in rank.reason


def test_a_proof_holds_for_the_binary_points_too():
    x = np.array([[0.1, 0.7], [0.4, 2.8]])
    assert hormander_rank(LINEAR, x).verdict == "deficient"
    # Doubling is exact in binary, but these floats do not print as each other's doubles.
    x = np.array([[1, 0.1 + 0.2], [2, 2 * (0.1 + 0.2)]])
    assert Fraction(str(x[1, 1])) != 2 * Fraction(str(x[0, 1]))
    assert not hormander_rank(LINEAR, x).proved


def test_exact_numbers_have_one_reading():
    for number in (Fraction, Decimal):
        rank = hormander_rank(LINEAR, [[number(str(v)) for v in row] for row in TYPED])
        assert (rank.rank, rank.verdict, rank.proved) == (2, "deficient", True)
    assert hormander_rank(LINEAR, [list(map(Fraction, row)) for row in TYPED]).verdict == "full"
    assert hormander_rank(LINEAR, [[1, Fraction(1, 2147483629)], [1, 1]]).verdict == "full"


def test_proved_ranks_agree_with_sympy_on_typed_points():
    rng, verdicts = np.random.default_rng(0), set()
    for _ in range(60):
        first = [Decimal(int(k)) / 100 for k in rng.integers(1, 1000, 2)]
        second = [int(rng.integers(3, 5)) * v for v in first]
        x = np.array([first, second], float)
        rank = hormander_rank(LINEAR, x)
        typed, binary = (
            2 * sympy.Matrix([[sympy.Rational(read(v)) for v in row] for row in x.tolist()]).rank()
            for read in (repr, float)
        )
        assert rank.rank == min(typed, binary) and rank.proved == (typed == binary)
        verdicts.add(rank.verdict)
    assert verdicts == {"full", "deficient", "undecided"}


BIG = [[2**53, 1], [2**53 + 1, 1]]


@pytest.mark.parametrize(
    "x",
    [
        np.array(BIG),
        np.array(BIG).astype(str),
        [[v, 0.5] for v, _ in BIG],
        pd.DataFrame(BIG).astype({1: float}),
        [[10**30, 1], [10**30 + 1, 1]],
    ],
)
def test_large_integers_do_not_coincide(x):
    rank = hormander_rank(five_fields(2), x)
    assert (rank.verdict, rank.proved, rank.equal_rows) == ("full", True, ())


def test_points_that_only_floats_merge_are_not_proved_to_coincide():
    assert not hormander_rank(five_fields(2), BIG, "numerical", max_length=2).proved
    assert not hormander_rank(five_fields(2), [["0.1", "1"], [f"0.1{'0' * 20}1", "1"]]).proved


@pytest.mark.parametrize("n", [10, pytest.param(1100, marks=pytest.mark.slow)])
def test_results_pickle_even_with_very_long_brackets(n):
    rank = hormander_rank(polynomial_fields(["1", "x^3"]), np.arange(n))
    assert len(rank.growth) > n / 2
    copy = pickle.loads(pickle.dumps(rank))
    assert copy.words == rank.words and jax.jit(lambda r: r.rank * r.ok)(copy) == n
    assert pickle.loads(pickle.dumps(lie.generates_polynomials(five_fields(2), 1))).ok


def test_a_deficit_modulo_the_prime_proves_nothing():
    assert (
        hormander_rank(polynomial_fields(["1, 0", "1, 2147483629*x - y"]), [[1, 0]]).verdict
        == "full"
    )
    assert hormander_rank(polynomial_fields(["1, 0", "0, y"]), [[0, 2147483629]]).verdict == "full"


def test_scaling_changes_no_rank_and_longer_brackets_lose_none():
    fields = reluode.random_tanh_fields(jax.random.key(1), 2)
    scaled = [
        lambda x, v=v, s=s: s * v(x) for v, s in zip(fields, [1e-9, 1e9, 1, 1e9, 1e-9], strict=True)
    ]
    rank = hormander_rank(fields, points(50))
    assert rank.growth == hormander_rank(scaled, points(50)).growth == (5, 15, 55, 100)
    assert rank.singular_values[-1] > rank.tolerance
    short = hormander_rank(five_fields(2), points(20), max_length=3)
    assert (short.verdict, short.growth) == ("undecided", (5, 11, 15))


@pytest.mark.slow
def test_the_kernel_vmaps_over_draws():
    growth = jax.jit(
        jax.vmap(
            lambda key: lie.rank_kernel(reluode.random_neural_fields(key, 2), points(16), 3).growth
        )
    )
    assert growth(jax.random.split(jax.random.key(0), 4)).tolist() == [[7, 28, 32]] * 4


def test_the_cutoff_is_respected():
    assert hormander_rank(five_fields(2, 2.0), points(6)).proved
    outside = hormander_rank(five_fields(2, 2.0), [[0.1, 0.2], [9, 9]])
    assert (outside.verdict, outside.rank) == ("undecided", 2)


def test_refusals():
    with pytest.raises(ReluodeError, match="dimension 3"):
        hormander_rank(five_fields(3), points(2))
    with pytest.raises(ReluodeError, match="polynomial"):
        hormander_rank([jnp.sin], points(2), "exact")
    with pytest.raises(ReluodeError, match="row 1.*not finite"):
        hormander_rank([jnp.sqrt, jnp.sin], [[1, 1], [-1, 1]])
    with pytest.raises(ReluodeError, match="limit"):
        hormander_rank(five_fields(2), points(10**4))


def test_command(tmp_path):
    np.savetxt(tmp_path / "p.csv", points(12), delimiter=",")
    figures = cli_json("rank", tmp_path / "p.csv", "--fields", "five")
    assert [figures[k] for k in ("rank", "dimension", "verdict", "proved")] == [
        24,
        24,
        "full",
        True,
    ]
    (tmp_path / "f.txt").write_text("# Heisenberg\n1, 0\n\n0, x1\n")
    assert cli_json("rank", tmp_path / "p.csv", "--fields", tmp_path / "f.txt")["words"] == [
        "V1",
        "V2",
        "[V2, V1]",
    ]
    assert cli("rank", tmp_path / "p.csv", "--fields", "six").exit_code == 1


def test_the_command_proves_only_what_holds_for_the_file(tmp_path):
    (tmp_path / "f.txt").write_text("x1, 0\nx2, 0\n0, x1\n0, x2\n")
    (tmp_path / "p.csv").write_text("a,b\n0.1,0.3\n0.3,0.9\n")
    figures = cli_json("rank", tmp_path / "p.csv", "--fields", tmp_path / "f.txt")
    assert (figures["rank"], figures["proved"]) == (2, False)
    (tmp_path / "p.csv").write_text(f"a,b\n{2**53},1\n{2**53 + 1},1\n")
    assert cli_json("rank", tmp_path / "p.csv")["verdict"] == "full"


def test_a_float32_file_is_read_as_typed(tmp_path):
    np.save(tmp_path / "p.npy", np.float32([[0.1, 0.3], [0.3, 0.9]]))
    (tmp_path / "f.txt").write_text("x1, 0\nx2, 0\n0, x1\n0, x2\n")
    assert not cli_json("rank", tmp_path / "p.npy", "--fields", tmp_path / "f.txt")["proved"]


def lifting(f):
    """∂x and f(x)∂y, which are full at the length 1 + the order of the zero of f."""
    return [lambda x: jnp.array([1, 0]), lambda x: jnp.array([0, f(x[0])])]


@pytest.mark.parametrize(
    "method", ["auto", "exact", "ball", "numerical", pytest.param("jacfwd", marks=pytest.mark.slow)]
)
def test_a_plateau_is_no_end(method):
    rank = hormander_rank(lifting(lambda x: x**5), [[0, 0]], method)
    assert (rank.verdict, rank.growth) == ("full", (1, 1, 1, 1, 1, 2))
    assert rank.proved == (method not in ("numerical", "jacfwd"))
    assert rank.words[-1].count("V1") == 5


def test_a_plateau_is_no_end_for_a_function_that_balls_lack():
    fields = lifting(lambda x: jnp.arcsinh(x) * x**3)
    rank = hormander_rank(fields, [[0, 0]])
    assert (rank.verdict, rank.proved, rank.growth) == ("full", False, (1, 1, 1, 1, 2))
    with pytest.raises(ReluodeError, match="ball arithmetic cannot follow"):
        hormander_rank(fields, [[0, 0]], "ball")


@pytest.mark.parametrize(
    ("f", "x", "zero"),
    [
        (lambda x: jnp.sin(x) ** 20, jnp.pi, 20),
        (lambda x: jnp.cos(x + jnp.pi / 2) ** 3, 0, 3),
        (lambda x: jnp.tanh(x) - jnp.sin(x), 0, 3),
        (lambda x: jnp.exp(x) - 1 - x - x**2 / 2, 0, 3),
        (lambda x: x**2 - 2 * jnp.exp(0 * x), 2**0.5, 1),
        (lambda x: (x - 0.1 - 0.2) ** 2, 0.3, 2),
        (jnp.cos, jnp.pi / 2 + 1e-12, 0),
    ],
)
def test_a_direction_counts_only_if_rounding_cannot_explain_it(f, x, zero):
    rank = hormander_rank(lifting(f), [[x, 0]])
    assert (rank.growth, rank.proved) == ((1,) * zero + (2,), True)


@pytest.mark.parametrize("n", [0, 1, 2, 3, pytest.param(4, marks=pytest.mark.slow)])
def test_trailers_reach_the_fibonacci_degrees(n):
    folded = hormander_rank(systems.trailers(n), [[0, 0, *(jnp.pi / 2 * np.arange(n, -1, -1))]])
    # Each new direction comes at the next Fibonacci number.
    lengths = [1, 1, 2, 3, 5, 8, 13][: n + 3]
    truth = tuple(np.searchsorted(lengths, range(1, lengths[-1] + 1), "right"))
    assert (folded.growth, folded.verdict, folded.proved) == (truth, "full", True)
    regular = hormander_rank(systems.trailers(n), points(1, n + 3) / 2)
    assert (regular.growth, regular.proved) == (tuple(range(2, n + 4)), True)


def test_classical_growth_vectors():
    for system in (systems.unicycle(), systems.brockett(), systems.car(), systems.chained(7)):
        rank = hormander_rank(system, np.zeros((1, system.m)))
        assert (rank.growth, rank.proved) == (tuple(range(2, system.m + 1)), True)
        assert (rank.question, rank.verdict) == ("controllability", "full")


def test_growth_and_words_agree_with_sympy_at_exact_right_angles():
    state = x, y, a, b, c = sympy.symbols("x y a b c")
    sin, cos = sympy.sin, sympy.cos
    letters = [
        sympy.Matrix([cos(a), sin(a), 0, sin(a - b), cos(a - b) * sin(b - c)]),
        sympy.Matrix([0, 0, 1, 0, 0]),
    ]
    point = {a: sympy.pi, b: sympy.pi / 2, c: 0}

    def field(word):
        if not isinstance(word, tuple):
            return letters[word]
        u, v = map(field, word)
        return v.jacobian(state) * u - u.jacobian(state) * v

    def rank_of(words):
        return sympy.Matrix.hstack(*(field(word).subs(point) for word in words)).rank()

    rank = hormander_rank(systems.trailers(2), [[0, 0, np.pi, np.pi / 2, 0]])
    assert rank.growth[:4] == tuple(rank_of(lie.lyndon_words(2, n)) for n in range(1, 5))
    assert rank_of(rank.brackets) == 5


@pytest.mark.parametrize("seed", [0, *(pytest.param(k, marks=pytest.mark.slow) for k in (1, 2))])
def test_every_method_agrees_with_jacfwd(seed):
    polynomial = reluode.random_polynomial_fields(seed, 2, 2)
    cases = [(polynomial, points(2 + seed), ["exact", "ball", "numerical"])]
    if seed:
        cases += [(systems.trailers(seed), [[0, 0, *[np.pi, np.pi / 2, 0][-seed - 1 :]]], ["ball"])]
    for fields, x, methods in cases:
        reference = hormander_rank(fields, x, "jacfwd")
        assert (reference.verdict, reference.proved) == ("full", False)
        assert {hormander_rank(fields, x, each).growth for each in methods} == {reference.growth}


@pytest.mark.parametrize("method", ["ball", "numerical"])
def test_floating_point_agrees_with_exact_ranks_of_sparse_fields(method):
    rng = np.random.default_rng(0)
    terms = ["0", "0", "0", "1", "x", "y", "z", "3*x^2", "x*y/7", "z^2/10", "y^3"]
    for _ in range(25):
        fields = polynomial_fields([list(rng.choice(terms, 3)) for _ in range(2)])
        x = rng.integers(0, 2, (1, 3))
        exact, found = (hormander_rank(fields, x, each, max_length=5) for each in ("exact", method))
        assert found.rank == exact.rank
        assert found.growth[: len(exact.growth)] == exact.growth[: len(found.growth)]


def test_with_a_drift_the_verdict_is_accessibility():
    # Here x can only grow, so the system is accessible and not controllable.
    one_way = polynomial_fields(["0, 1"]).with_drift("y^2, 0")
    for method in ("exact", "ball"):
        rank = hormander_rank(one_way, [[0, 0]], method)
        assert (rank.question, rank.verdict, rank.ok) == ("accessibility", "accessible", True)
        assert rank.growth == (1, 1, 2) and rank.words[1] in ("[V1, [V1, V0]]", "[V1, [V0, V1]]")
    assert lie.bracket_field(one_way, (0, (0, -1)))(np.zeros(2)).tolist() == [2, 0]
    assert lie.stacked(one_way, 2).drift(jnp.arange(4.0)).tolist() == [1, 0, 9, 0]
    assert jax.jit(lambda: lie.rank_kernel(one_way, [[0, 0]], 3))().growth.tolist() == [1, 1, 2]
    pendulum = polynomial_fields(["0, 1"]).with_drift(lambda x: jnp.array([x[1], -jnp.sin(x[0])]))
    rank = hormander_rank(pendulum, [[np.pi, 0]])
    assert (rank.verdict, rank.proved, rank.growth) == ("accessible", True, (1, 2))


SPINS = systems.spins([-1, 0.3, 1])
BLOCH = [
    lambda x: jnp.array([0, -x[2], x[1], 0]),
    lambda x: jnp.array([x[2], 0, -x[0], 0]),
    lambda x: x[3] * jnp.array([-x[1], x[0], 0, 0]),
]


def test_bloch_spins_end_at_their_greatest_rank():
    rank = hormander_rank(systems.bloch(), SPINS)
    assert (rank.growth, rank.greatest, rank.dimension) == ((2, 4, 6), 6, 15)
    assert (rank.verdict, rank.proved, rank.ok) == ("accessible on the level set", True, True)
    assert hormander_rank(systems.bloch(), SPINS, invariants=[]).verdict == "deficient"
    # Relaxation changes the length of a spin, so the system no longer carries that invariant.
    relaxing = systems.bloch().with_drift("-x4*x2 - x1, x4*x1 - x2, 1 - x3, 0, 0")
    assert hormander_rank(relaxing, SPINS).rank == 9


@pytest.mark.parametrize("scale", [1, 0.1, np.pi])
def test_the_invariants_of_hand_written_fields_are_found(scale):
    rank = hormander_rank([lambda x, v=v: scale * v(x) for v in BLOCH], SPINS[:, :4])
    assert (rank.growth, rank.greatest) == ((2, 4, 6), 6)
    assert (rank.verdict, rank.proved) == ("deficient", True)
    assert set(map(sympy.sympify, rank.invariants)) == set(
        sympy.sympify(["x4", "x1^2 + x2^2 + x3^2"])
    )


def test_given_invariants_are_checked():
    x, given = SPINS[:, :4], [lambda x: jnp.linalg.norm(x[:3]), "x4"]
    rank = hormander_rank(BLOCH, x, invariants=given)
    assert (rank.verdict, rank.proved, rank.rank) == ("full on the level set", True, 6)
    # A repeated invariant takes away no further direction, and a missing one is still noticed.
    assert hormander_rank(BLOCH, x, invariants=[*given, "x4^3"]).rank == 6
    assert hormander_rank(BLOCH, x, invariants="x4").verdict == "deficient"
    # These have DI·V = 0 at the points themselves, or very nearly everywhere.
    for wrong in ("x3", lambda x: jnp.sin(x[2]), "x1^2 + x2^2 + 1.0000000000001*x3^2"):
        with pytest.raises(ReluodeError, match="invariant 2 is not one"):
            hormander_rank(BLOCH, x, invariants=["x4", wrong])


def test_an_invariant_that_is_only_checked_numerically_proves_nothing():
    swing = [lambda x: jnp.array([x[1], -jnp.sin(x[0])])]
    plain, disguised = (
        hormander_rank(swing, [[0.3, 0.2]], invariants=lambda x, v=v: x[1] ** 2 / 2 + v(x[0]))
        for v in (lambda a: -jnp.cos(a), lambda a: 2 * jnp.sin(a / 2) ** 2)
    )
    assert plain.verdict == disguised.verdict == "full on the level set"
    assert plain.proved and not disguised.proved


def test_a_point_at_rest_ends_the_search():
    rank = hormander_rank(polynomial_fields(["y, x^2", "y^2, x"]), [[0, 0], [1, 2]])
    assert (rank.verdict, rank.proved, rank.rank, rank.greatest) == ("deficient", True, 2, 2)


def test_growth_stays_small():
    # Equal spins keep the angle between them, which is no invariant of one point.
    twins = systems.spins([1, 1], 1, [[0, 0, 1], [1, 0, 0]])
    rank = hormander_rank(systems.bloch(), twins, max_length=40)
    assert (rank.verdict, rank.rank, rank.length, len(rank.growth)) == ("undecided", 3, 40, 17)


@pytest.mark.parametrize("method", ["exact", "numerical"])
def test_an_unfinished_length_is_not_recorded(method, monkeypatch):
    fields, x = five_fields(2), points(20)
    whole, lengths = hormander_rank(fields, x).growth, set()
    for budget in range(1, 60, 4):
        with monkeypatch.context() as patch:
            patch.setattr("time.monotonic", itertools.count().__next__)
            rank = hormander_rank(fields, x, method, budget=budget)
        assert rank.growth == whole[: rank.length] and len(rank.words) == rank.rank
        lengths.add(rank.length)
    assert len(lengths) > 2


def test_the_command_takes_invariants_and_a_drift(tmp_path):
    np.savetxt(tmp_path / "p.csv", SPINS, delimiter=",")
    figures = cli_json("rank", tmp_path / "p.csv", "--fields", "bloch")
    assert [figures[k] for k in ("question", "greatest", "growth")] == [
        "accessibility",
        6,
        [2, 4, 6],
    ]
    wrong = cli("rank", tmp_path / "p.csv", "--fields", "bloch", "--invariant", "x1")
    assert wrong.exit_code == 1 and "is not one" in wrong.stderr


def test_the_numerical_method_takes_a_point_turned_onto_an_axis_to_be_on_it():
    assert hormander_rank(lifting(jnp.sin), [[np.cos(np.pi / 2), 1]], "numerical").growth == (1, 2)


def test_a_vector_is_one_point_of_a_system():
    assert hormander_rank(systems.brockett(), [0, Fraction(1, 3), 0.1]).growth == (2, 3)


def test_one_rotation_written_twice_gives_one_direction():
    turn = np.array([[0, -1.0], [1, 0]])
    for angle in np.arange(1, 9) * 0.7:
        q = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        fields = [lambda x, a=a: a @ x for a in (turn, q @ turn @ q.T)]
        rank = hormander_rank(fields, [[0, 1]], max_length=4)
        assert (rank.rank, rank.ok) == (1, False)
        assert rank.verdict == "deficient" or "in V2 is rounded" in rank.reason


@pytest.mark.parametrize("scale", [1, 1e-9, 1e9, np.pi * 1e-30])
@pytest.mark.parametrize("factor", [lambda x: 1, lambda x: x[1]], ids=["array", "scalars"])
def test_a_computed_constant_holds_the_rounding_of_its_neighbours(scale, factor):
    def rank(c):
        fields = [lambda x, c=c: scale * jnp.array([c * factor(x), factor(x)]) for c in (c, 0)]
        return hormander_rank(fields, [[0, 1]], max_length=3)

    residue = rank(np.cos(np.pi / 2))
    assert (residue.verdict, residue.rank, residue.proved) == ("undecided", 1, False)
    assert "6.123234e-17 in V1" in residue.reason
    # A typed constant is meant, however small, and so is a computed one far above rounding.
    for meant in map(rank, (6e-17, np.pi * 1e-12)):
        assert (meant.verdict, meant.proved) == ("full", True)


def linear_system(a, b):
    return reluode.VectorFields([lambda x: b + 0 * x], len(b), drift=lambda x: a @ x)


def uncontrollable(rng, m):
    """A pair in Kalman's form whose last mode no input reaches, in other coordinates."""
    a, b, change = rng.normal(size=(m, m)), rng.normal(size=m), rng.normal(size=(m, m))
    a[-1, :-1] = b[-1] = 0
    return np.float32(change @ a @ np.linalg.inv(change)), np.float32(change @ b)


@pytest.mark.parametrize("m", [2, 3, 4])
def test_float32_constants_hold_the_rounding_of_float32(m):
    rng, origin = np.random.default_rng(m), np.zeros((1, m))
    for scale, held in itertools.product([1, 2**17], [np.float32, np.float64] * 2):
        a, b = (held(part) for part in uncontrollable(rng, m))
        rank = hormander_rank(linear_system(scale * a, b), origin, max_length=m + 1)
        assert (rank.verdict, rank.rank) == ("undecided", m - 1) and "is rounded" in rank.reason
        a, b = (held(np.float32(rng.normal(size=shape))) for shape in ((m, m), m))
        rank = hormander_rank(linear_system(scale * a, b), origin)
        assert (rank.verdict, rank.proved) == ("accessible", True)


def test_a_float32_residue_with_few_bits_is_no_direction():
    c = np.float32(1) - np.float32(1 - 6e-8)
    fields = [lambda x: jnp.array([c * x[1], x[1]]), lambda x: jnp.array([0 * x[1], x[1]])]
    assert hormander_rank(fields, [[0, 1]], max_length=3).verdict == "undecided"


def test_a_slow_orbit_is_no_rounding_of_its_radius():
    mu, radius = 1.327e20, 1.496e11

    def orbit(x):
        return jnp.array([x[2], x[3], x[0] * x[3] ** 2 - mu / x[0] ** 2, -2 * x[2] * x[3] / x[0]])

    planet = reluode.VectorFields([lambda x: jnp.array([0, 0, 0, 1 / x[0]])], 4, drift=orbit)
    rank = hormander_rank(planet, [[radius, 0, 0, np.sqrt(mu / radius**3)]])
    assert (rank.verdict, rank.proved) == ("accessible", True)


def test_large_units_do_not_blur_a_computed_constant():
    mu, spin, mass = 6.6743e-11 * 5.9722e24, 2 * np.pi / 86164, 1234.0

    def orbit(x):
        pull = (spin**2 - mu / jnp.sum(x[:2] ** 2) ** 1.5) * x[:2]
        return jnp.concatenate([x[2:], pull + 2 * spin * jnp.array([x[3], -x[2]])])

    satellite = reluode.VectorFields([lambda x: jnp.array([0, 0, 0, 1 / mass])], 4, drift=orbit)
    rank = hormander_rank(satellite, [7e6, 0, 0, 7e3])
    assert (rank.verdict, rank.proved) == ("accessible", True)


@pytest.mark.parametrize("method", ["jacfwd", pytest.param("auto", marks=pytest.mark.slow)])
def test_rounding_is_no_direction_where_balls_cannot_follow(method):
    def nothing(x):
        return jnp.cosh(jnp.arcsinh(x)) ** 2 - x**2 - 1

    rank = hormander_rank(lifting(nothing), [[0.7, 0]], method, max_length=2)
    assert (rank.verdict, rank.rank) == ("undecided", 1)
    a, b = uncontrollable(np.random.default_rng(0), 2)
    disguised = linear_system(a, b).with_drift(lambda x: a @ jnp.arcsinh(x))
    assert hormander_rank(disguised, [0, 0], method, max_length=2).rank == 1


def test_elimination_in_blocks_agrees_with_flint():
    rng, prime = np.random.default_rng(0), PRIMES[0]
    vectors = rng.integers(prime - 9, prime, (600, 330)) * (rng.random((600, 330)) < 0.9)
    vectors[1::3] = (vectors[::3] + 7 * vectors[0]) % prime
    vectors[5] = vectors[:, 2] = 0
    echelon, found = Echelon(prime), []
    for first in range(0, 600, BLOCK):
        found += [first + k for k in echelon.extend(vectors[first : first + BLOCK])]
    reduced, rank = flint.nmod_mat(vectors.T.tolist(), prime).rref()
    assert found == [next(k for k, v in enumerate(row) if v) for row in reduced.tolist()[:rank]]


def test_the_budget_stops_the_elimination(monkeypatch):
    # On this clock only elimination takes time, at a second for each block.
    blocks, extend = [], Echelon.extend
    monkeypatch.setattr(Echelon, "extend", lambda e, v: blocks.append(len(v)) or extend(e, v))
    monkeypatch.setattr("time.monotonic", lambda: len(blocks))
    rank = hormander_rank(five_fields(2), points(2500), budget=2)
    assert len(blocks) <= 4 and max(blocks) <= BLOCK and "time budget" in rank.reason
    assert rank.verdict == "undecided" and BLOCK < rank.rank == len(rank.words) <= sum(blocks)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_computed_points_prove_nothing_that_their_rounding_explains(dtype):
    angles = dtype([0, np.pi])
    opposite = np.c_[np.cos(angles), np.sin(angles)]
    for method in "exact", "ball":
        rank = hormander_rank(LINEAR, opposite, method, max_length=3)
        assert (rank.rank, rank.verdict) == (2, "undecided")
    rank = hormander_rank(lifting(jnp.cos), dtype([[np.pi / 2, 0]]))
    assert (rank.growth, rank.proved) == ((1, 2), True)
    assert hormander_rank(LINEAR, [[1, 0], [-1, 1e-16]]).verdict == "full"
