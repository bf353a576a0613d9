"""The recurrent ops: causal convolution, the gated delta rule and Mamba-2. A step's `StateSlots` index `states`."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from doppler_engine.arrays import Floats
from doppler_engine.backends.cpu.threads import ThreadPool
from doppler_engine.backends.step import NOWHERE, Step
from doppler_engine.graph.ops import UNIT_LENGTH_EPS


class _Run(NamedTuple):
    tokens: range
    state: Floats  # where the final state belongs, holding the first for now
    copies: dict[int, Floats]  # by token


def runs(step: Step, states: Floats) -> Iterator[_Run]:
    assert step.states
    for (start, stop), source, final in zip(step.spans(), step.states.sources, step.states.finals, strict=True):
        if step.positions[start] == 0:
            states[final] = 0
        elif source != final:
            states[final] = states[source]
        slots = enumerate(step.states.copies[start:stop].tolist(), start)
        yield _Run(range(start, stop), states[final], {token: states[slot] for token, slot in slots if slot != NOWHERE})


def convolve(x: Floats, taps: Floats, states: Floats, step: Step) -> Floats:
    """A causal depthwise convolution. `taps` is [age, channel], oldest first."""
    out = np.zeros(x.shape, np.float32)
    for tokens, history, copies in runs(step, states):
        inputs = np.concatenate([history, x[tokens.start : tokens.stop]])
        for age, tap in enumerate(taps):
            out[tokens.start : tokens.stop] += inputs[age : age + len(tokens)] * tap
        history[...] = inputs[len(tokens) :]
        for token, copy in copies.items():
            copy[...] = inputs[token + 1 - tokens.start :][: len(history)]
    return out


def delta_scan(x: Floats, decays: Floats, strengths: Floats, states: Floats, step: Step, workers: ThreadPool) -> Floats:
    _, heads, key_dim, value_dim = states.shape
    values = x[:, -heads * value_dim :].reshape(len(x), heads, 1, value_dim)
    both = x[:, : -heads * value_dim].reshape(len(x), 2, -1, 1, key_dim)
    both = both / np.sqrt((both * both).sum(axis=-1, keepdims=True) + UNIT_LENGTH_EPS)
    both = np.repeat(both, heads // both.shape[2], axis=2)
    queries, keys = both[:, 0] * key_dim**-0.5, both[:, 1]
    out = np.empty(values.shape, np.float32)

    def scan(job: tuple[_Run, slice]) -> None:
        (tokens, state, copies), share = job
        memory = state[share]
        for token in tokens:
            key = keys[token, share]
            memory *= decays[token, share, None, None]
            change = (values[token, share] - key @ memory) * strengths[token, share, None, None]
            memory += key.transpose(0, 2, 1) * change
            out[token, share] = queries[token, share] @ memory
            if token in copies:
                copies[token][share] = memory

    # A quarter of the heads at a time stays in cache through a prompt.
    shares = [slice(heads * part // 4, heads * (part + 1) // 4) for part in range(4)]
    workers.each([(run, share) for run in runs(step, states) for share in shares], scan)
    return out.reshape(len(x), -1)


def selective_scan(x: Floats, decays: Floats, steps: Floats, states: Floats, step: Step) -> Floats:
    _, heads, size, head_dim = states.shape
    inputs = x[:, : -2 * size].reshape(len(x), heads, 1, head_dim) * steps[:, :, None, None]
    out = np.empty((len(x), heads, head_dim), np.float32)
    for tokens, state, copies in runs(step, states):
        for token in tokens:
            state *= decays[token, :, None, None]
            state += x[token, -2 * size : -size, None] * inputs[token]
            out[token] = x[token, -size:] @ state
            if token in copies:
                copies[token][...] = state
    return out.reshape(len(x), -1)
