import json
import runpy

import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from oracles import ROOT, python

from reluode import Objective, adjoint_grad, datasets, train

LAB = runpy.run_path(str(ROOT / "scripts" / "laboratory.py"))
DATA = datasets.cloud()


@pytest.mark.slow
def test_from_scratch(expected):
    figures, joint = json.loads(python("scripts/laboratory.py", "--json")), expected["joint"]
    names = ("K", "alpha", "phi", "errors_A", "errors_B", "a_right_b_wrong", "a_wrong_b_right")
    assert [figures[name] for name in names] == [20, 0, 60, 42, 760, 739, 21]
    for model in "AB":
        assert_allclose(figures[f"wilson95_{model}"], joint[model]["wilson95"], rtol=1e-4)
        assert_allclose(figures[f"per_class_{model}"], joint[model]["per_class"])
    losses = [
        row.get("validation_loss_cancellation_free", row["validation_loss"])
        for row in expected["grid_A"]
    ]
    assert_allclose(figures["validation_losses"], losses, rtol=1e-9)


def test_initial_gradient(expected):
    reference, control = expected["K5_alpha1e-2"], LAB["initial"](5)
    gradient = adjoint_grad(control, *DATA, Objective(l2=1e-2))[1]
    for ours, theirs in ((control, "initial_parameters"), (gradient, "initial_gradient")):
        for block, name in ((ours.w.mT, "W"), (ours.a, "A"), (ours.b, "b")):
            assert_allclose(block, reference[theirs][name], atol=1e-15)


@pytest.mark.parametrize("steps", [0, 1, 10, 100])
def test_adam_steps(expected, steps):
    row = expected["K5_alpha1e-2"]["after_adam_steps"][str(steps)]
    settings = {
        "optimiser": optax.adam,
        "learning_rate": 0.05,
        "l2": 1e-2,
        "standardise": False,
        "keep_best": False,
    }
    result = train(
        *DATA,
        start=LAB["initial"](5),
        steps=steps,
        validation=datasets.cloud("validation"),
        **settings,
    )
    ours = [result.loss, result.validation_loss, Objective(l2=1e-2)(result.control, *DATA)]
    assert_allclose(
        np.array(ours),
        [row["train_data_loss"], row["validation_loss"], row["objective"]],
        rtol=1e-11,
    )
