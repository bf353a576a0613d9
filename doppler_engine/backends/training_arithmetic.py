"""The arithmetic of training, as docs/arithmetic.md defines it. Tests hold the kernels to this program, bit for bit."""

import numpy as np
from numpy.typing import NDArray

from doppler_engine.arrays import Floats
from doppler_engine.backends import arithmetic
from doppler_engine.backends.arithmetic import GELU_CUBIC, GELU_LINEAR, LOG2_E, LOWEST, chain, plus, reciprocal, times
from doppler_engine.backends.training import NORM_PARTS, AdamStep, mass_parts


def cross_entropy_gradient(logits: Floats, target: int) -> Floats:
    weights = arithmetic.exp(plus(logits, -logits.max()))
    high, middle, _ = mass_parts(arithmetic.total_mass(weights))
    return plus(
        times(weights, reciprocal(plus(high, times(middle, 2.0**-24)))), -1.0 * (np.arange(len(logits)) == target)
    )


def product(left: Floats, right: Floats) -> Floats:
    """left @ right, for every product of the backward pass. LoRA's scale is folded into `right` first."""
    return chain(left[:, None], right.T)


def norm_gradient(dy: Floats, x: Floats, gains: Floats, eps: float, is_layer_norm: bool) -> Floats:
    gained = times(dy, gains)
    if is_layer_norm:
        x, gained = arithmetic.centred(x), arithmetic.centred(gained)
    scale = arithmetic.inverse_rms(x, eps)
    pull = times(times(times(arithmetic.dot(x, gained)[..., None], 1 / x.shape[-1]), scale), scale)
    return times(plus(gained, -times(x, pull)), scale)


def rope_gradient(first: Floats, second: Floats, cos: Floats, sin: Floats) -> tuple[Floats, Floats]:
    """Of a pair's two elements: the rotation backwards."""
    return plus(times(first, cos), times(second, sin)), plus(times(second, cos), -times(first, sin))


def activation_and_slope(x: Floats, name: str) -> tuple[Floats, Floats]:
    """SiLU and GELU's approximation are x * sigmoid(z)."""
    z, z_slope, held = x, np.ones_like(x), np.clip(x, -15, 15)
    if name == "exact_gelu":
        cdf, bell = arithmetic.normal_cdf(x), arithmetic.exp(times(times(held, held), -0.5))
        return times(x, cdf), plus(cdf, times(times(held, arithmetic.NORMAL_PEAK), bell))
    if name == "gelu":
        cubic = times(times(held, held), GELU_CUBIC)
        z, z_slope = times(held, plus(cubic, GELU_LINEAR)), plus(times(cubic, 3), GELU_LINEAR)
    sigmoid = reciprocal(plus(arithmetic.exp(-z), 1))
    return times(x, sigmoid), times(sigmoid, plus(times(times(x, z_slope), plus(1, -sigmoid)), 1))


def gate_gradient(dy: Floats, gate: Floats, up: Floats, name: str) -> tuple[Floats, Floats]:
    active, slope = activation_and_slope(gate, name)
    return times(times(dy, up), slope), times(dy, active)


def soft_cap_slope(capped: Floats, cap: float) -> Floats:
    return plus(1, -times(ratio := times(capped, 1 / cap), ratio))


def attention_gradient(
    dy: Floats,
    y: Floats,
    queries: Floats,
    keys: Floats,
    values: Floats,
    sees: NDArray[np.bool_],
    scale: float,
    cap: float | None,
) -> tuple[Floats, Floats, Floats]:
    """At the queries, keys and values of one key head. A row of the first three is a token of one of its query heads,
    head after head, and `sees` says which keys that row sees.
    """
    scores = arithmetic.scores_of(queries[:, None], keys, scale, cap)
    peaks = np.ceil(np.where(sees, scores, LOWEST).max(axis=1, keepdims=True))
    weights = arithmetic.exp2(np.where(sees, plus(scores, -peaks), LOWEST))
    inverses = reciprocal(chain(weights, np.ones_like(weights)))[:, None]
    pulls = plus(chain(dy[:, None], values), -chain(dy, y)[:, None])

    def slopes(weights: Floats) -> Floats:
        return times(times(weights, pulls), soft_cap_slope(scores, cap * LOG2_E) if cap else 1)

    shares = times(weights, inverses)
    at_queries = times(product(slopes(weights), keys), times(inverses, scale))
    return at_queries, times(product(slopes(shares).T, queries), scale), product(shares.T, dy)


def partial_squares(gradients: Floats, scale: float) -> Floats:
    """Squares go to the parts in turn. The host adds the parts exactly."""
    parts, scaled = np.zeros(NORM_PARTS, np.float32), times(np.pad(gradients, (0, -len(gradients) % NORM_PARTS)), scale)
    for row in scaled.reshape(-1, NORM_PARTS):
        parts = plus(parts, times(row, row))
    return parts


def adamw(
    parameters: Floats, gradients: Floats, means: Floats, squares: Floats, step: AdamStep, clipping: float
) -> tuple[Floats, Floats, Floats]:
    """The new parameters, means and squares."""
    gradients = times(times(gradients, step.gradient_scale), clipping)
    means = plus(means, times(plus(gradients, -means), step.mean_rate))
    squares = plus(squares, times(plus(times(gradients, gradients), -squares), step.square_rate))
    divisors = plus(times(times(squares, arithmetic.inverse_root(squares)), step.root_scale), step.eps)
    moves = times(times(means, step.step_size), reciprocal(divisors))
    return plus(times(parameters, step.kept), -moves), means, squares
