"""The mergers against float64, and the choices that need no model."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from doppler_engine.backends.capacity import Seating
from doppler_engine.backends.sampler import Term, merge_of
from doppler_engine.backends.step import Step
from doppler_engine.engine.ensembles.sample import LIKELIEST, agree
from doppler_engine.loading.devices import open_backend
from doppler_engine.tasks.network.runtime import cosine
from doppler_engine.tasks.network.walk import elect, nearest
from tests.support import tiny
from tests.support.marks import hardware

TOP = 5


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def expected_logprobs(rows, strategy, weights, temperature, vocabulary):
    rows, weights = rows.astype(np.float64), np.array(weights)[:, None] / sum(weights)
    merged = {
        "weighted": lambda: (weights * rows).sum(axis=0),
        "max": lambda: log_softmax(rows).max(axis=0),
        "mixture": lambda: np.log((weights * np.exp(log_softmax(rows))).sum(axis=0)),
    }[strategy]()
    return log_softmax(merged[:vocabulary] / temperature)


def on_device(backend, rows):
    if not hasattr(backend, "gpu"):
        return rows
    from doppler_engine.backends.gpu.dispatch import padded, working_buffer
    from doppler_engine.backends.gpu.readout import DeviceLogits

    wide = np.pad(rows, ((0, 0), (0, padded(rows.shape[1]) - rows.shape[1])))
    with (device := backend.gpu.device).errors("writing"):
        device.write(buffer := device.create_buffer(working_buffer("logits", wide.nbytes, "")), 0, wide)
    return DeviceLogits(buffer, rows.shape[1])


@pytest.mark.parametrize("width", [tiny.VOCABULARY, hardware(151_936)])
def test_each_strategy_follows_its_formula(backend, width, configure):
    """The members' offsets differ widely, their heads are wider than what is merged, and weights may be 0."""
    setup = tiny.resolved(configure(backend))
    capacity, vocabulary = replace(tiny.capacity(setup), top_logprobs=TOP), width - 3
    rows = 6 * tiny.uniform(0, 3, width) + np.float32([[0], [40], [-25]])
    best, logprobs = rows.argmax(axis=1), log_softmax(rows.astype(np.float64)).max(axis=1)
    cases = [
        ("weighted", [1, 2, 5], 1.0),
        ("weighted", [0, 0, 3], 0.5),
        ("weighted", [4], 2.0),
        ("max", [1, 1, 1], 1.0),
        ("max", [1], 0.5),
        ("mixture", [1, 2, 5], 1.0),
        ("mixture", [0, 1, 1], 2.0),
    ]
    seats = [4, 0, 2]
    merges = [
        merge_of(strategy, temperature, list(map(Term, seats, best.tolist(), logprobs.tolist(), weights)))
        for strategy, weights, temperature in cases
    ]
    each, zeros = np.arange(len(cases)), np.zeros(len(cases), np.int64)
    tables = np.zeros((len(cases), 1, capacity.pages_per_sequence), np.int64)
    samplers = dict.fromkeys(each.tolist(), LIKELIEST)
    step = Step(zeros, zeros, each, tables, each, zeros[:0], samplers, {}, None, None, {})
    with (
        closing(open_backend(setup.config)) as opened,
        closing(opened.merger(Seating(3 * len(cases), vocabulary, width), capacity)) as merger,
    ):
        merger.seat(on_device(opened, rows), dict(enumerate(seats)))
        draws = merger.draw(step, merges)
    for row, (strategy, weights, temperature) in enumerate(cases):
        expected = expected_logprobs(rows[: len(weights)], strategy, weights, temperature, vocabulary)
        np.testing.assert_allclose(draws.top_logprobs[row], np.sort(expected)[::-1][:TOP], atol=2e-5)
        np.testing.assert_allclose(draws.top_logprobs[row], expected[draws.top_token_ids[row]], atol=2e-5)
        assert draws.token_ids[row] == draws.top_token_ids[row, 0]


def test_the_worked_example_of_agreement():
    """K = 2, with p1 = [0.6, 0.3, 0.1] and p2 = [0.1, 0.5, 0.4]."""
    agreed = agree([{0: 0.6, 1: 0.3}, {1: 0.5, 2: 0.4}], 0.0)
    assert agreed == {"token_id": 1, "agreement": 1.0, "weights": pytest.approx([0.375, 0.625], abs=1e-15)}


def test_agreement_breaks_ties_by_probability_then_order_and_has_a_threshold():
    assert agree([{3: 0.2}, {5: 0.2}], 0.0)["token_id"] == 3
    apart = [{3: 0.2}, {5: 0.7}]
    weights = pytest.approx([1e-4 / 0.7001, 0.7 / 0.7001])
    assert agree(apart, 0.5) == {"token_id": 5, "agreement": 0.5, "weights": weights}
    assert agree(apart, 0.51)["weights"] == [0.5, 0.5]
    assert agree([{1: 0.9, 2: 0.01}, {2: 0.01}], 0.0)["token_id"] == 2


def test_the_router_ranks_by_cosine():
    assert cosine([3, 4], [4, 3]) == pytest.approx(0.96)
    assert cosine([1e200, 0], [-1e-200, 0]) == -1
    assert cosine([0, 0], [1, 2]) == 0
    assert nearest({"a": 0.1, "b": 0.5, "c": 0.9, "d": 0.5}, 3) == ["c", "b", "d"]


def test_equal_answers_pool_their_votes_and_ties_go_to_the_earlier():
    answers = {"a": "x", "b": "y", "c": "y"}
    assert elect(answers, {"a": 1, "b": 1, "c": 1}) == "b"
    assert elect(answers, {"a": 0.5, "b": 0.2, "c": 0.4}) == "c"
    assert elect(answers, {"a": 0.5, "b": 0.25, "c": 0.25}) == "a"
