"""The ops with state. `states` has an entry for each sequence, which they update in place."""

from collections.abc import Iterator

import numpy as np

from doppler_engine.arrays import Floats
from doppler_engine.backends.numpy.workers import Workers
from doppler_engine.backends.step import Step
from doppler_engine.graph.ops import UNIT_LENGTH_EPS


def _runs(step: Step, states: Floats) -> Iterator[tuple[range, Floats]]:
    for start, stop in step.spans():
        state = states[step.sequences[start]]
        if step.positions[start] == 0:
            state[...] = 0
        yield range(start, stop), state


def convolve(x: Floats, taps: Floats, states: Floats, step: Step) -> Floats:
    """`taps` is [age, channel], oldest first."""
    out = np.zeros(x.shape, np.float32)
    for tokens, history in _runs(step, states):
        inputs = np.concatenate([history, x[tokens.start : tokens.stop]])
        for age, tap in enumerate(taps):
            out[tokens.start : tokens.stop] += inputs[age : age + len(tokens)] * tap
        history[...] = inputs[len(tokens) :]
    return out


def delta_scan(x: Floats, decays: Floats, strengths: Floats, states: Floats, step: Step, workers: Workers) -> Floats:
    _, heads, key_dim, value_dim = states.shape
    values = x[:, -heads * value_dim :].reshape(len(x), heads, 1, value_dim)
    both = x[:, : -heads * value_dim].reshape(len(x), 2, -1, 1, key_dim)
    both = both / np.sqrt((both * both).sum(axis=-1, keepdims=True) + UNIT_LENGTH_EPS)
    both = np.repeat(both, heads // both.shape[2], axis=2)
    queries, keys = both[:, 0] * key_dim**-0.5, both[:, 1]
    out = np.empty(values.shape, np.float32)

    def scan(job: tuple[range, Floats, slice]) -> None:
        tokens, state, share = job
        memory = state[share]
        for token in tokens:
            key = keys[token, share]
            memory *= decays[token, share, None, None]
            change = (values[token, share] - key @ memory) * strengths[token, share, None, None]
            memory += key.transpose(0, 2, 1) * change
            out[token, share] = queries[token, share] @ memory

    # A quarter of the heads at a time stays in cache through a prompt.
    shares = [slice(heads * part // 4, heads * (part + 1) // 4) for part in range(4)]
    workers.each([(*run, share) for run in _runs(step, states) for share in shares], scan)
    return out.reshape(len(x), -1)
