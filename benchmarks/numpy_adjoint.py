"""A plain NumPy adjoint of the Euler network with the logistic loss, and Adam: a peer."""

import numpy as np
from scipy.special import expit


def value_and_grad(theta: list, h: float, x: np.ndarray, y: np.ndarray, activation: str) -> tuple:
    w, a, b = theta
    tanh, tape = activation == "tanh", []
    for k in range(len(w)):
        s = x @ a[k].T + b[k]
        z = np.tanh(s) if tanh else np.maximum(s, 0)
        tape.append((x, z))
        x = x + z @ (h * w[k])
    sign = 4 * (1 - 2 * y)
    u, p = sign * (x[:, 0] - 1), np.zeros_like(x)
    p[:, 0] = sign * expit(u) / len(x)
    to_w, to_a, to_b = (np.empty_like(v) for v in theta)
    for k in reversed(range(len(w))):
        x, z = tape[k]
        q = (p @ (h * w[k].T)) * (1 - z * z if tanh else z > 0)
        to_w[k], to_a[k], to_b[k] = h * (z.T @ p), q.T @ x, q.sum(0)
        p = p + q @ a[k]
    return np.logaddexp(0, u).mean(), [to_w, to_a, to_b]


def adam(theta: list, h: float, x: np.ndarray, y: np.ndarray, alpha: float, steps: int) -> list:
    theta = [np.array(v) for v in theta]
    means, squares = ([np.zeros_like(v) for v in theta] for _ in range(2))
    for t in range(1, steps + 1):
        gradient = value_and_grad(theta, h, x, y, "tanh")[1]
        for v, g, m, s in zip(theta, gradient, means, squares, strict=True):
            g += 2 * alpha * h * v
            m += 0.1 * (g - m)
            s += 0.001 * (g * g - s)
            v -= 0.05 * (m / (1 - 0.9**t)) / (np.sqrt(s / (1 - 0.999**t)) + 1e-8)
    return theta
