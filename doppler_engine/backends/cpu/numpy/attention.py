"""Attention and its gradient, a token at a time, so that no product's shape depends on the batch."""

import numpy as np

from doppler_engine.arrays import Floats
from doppler_engine.backends.capacity import first_visible
from doppler_engine.backends.cpu.cache import Store
from doppler_engine.backends.cpu.kernel_set import Frame
from doppler_engine.backends.cpu.rowwise import soft_cap
from doppler_engine.graph.ops import Attention
from doppler_engine.graph.training_ops import AttentionGradient


def attend(op: Attention, stores: list[Store], sinks: Floats | None, frame: Frame) -> Floats:
    step, queries = frame.step, _by_heads(frame[op.rotated][:, : op.out.width], op)
    out = np.empty(queries.shape, np.float32)
    for token, position in enumerate(step.positions.tolist()):
        tables = step.page_tables[step.sequences[token]]
        slots = [store.slots(tables, store.tier.visible(position, position)) for store in stores]
        slots[-1][-1] = frame.cache_slots[token, stores[-1].pool]  # a drafted sibling's is not in the page table
        keys, values = (
            np.concatenate([store.halves[half].read(own) for store, own in zip(stores, slots, strict=True)])
            for half in (0, -1)
        )
        out[token] = _softmax(_scores(queries[token], keys.swapaxes(0, 1), op), sinks) @ values.swapaxes(0, 1)
    return out.reshape(len(out), -1)


def attention_gradient(op: AttentionGradient, frame: Frame) -> Floats:
    forward, width, rotated = op.forward, op.dy.width, frame[op.rotated]
    dy, y, queries = (_by_heads(rows, forward) for rows in (frame[op.dy], frame[op.y], rotated[:, :width]))
    keys, values = (_by_heads(rows, forward)[:, :, 0].swapaxes(0, 1) for rows in (rotated[:, width:], frame[op.values]))
    at_queries, at_keys, at_values = (np.zeros(each.shape, np.float32) for each in (queries, keys, values))
    for token, position in enumerate(frame.step.positions.tolist()):
        seen = np.s_[:, token - position + first_visible(position, forward.cache.window) : token + 1]
        weights = _softmax(scores := _scores(queries[token], keys[seen], forward), None)
        slopes = weights * (dy[token] @ values[seen].mT - (dy[token] * y[token]).sum(axis=-1, keepdims=True))
        slopes *= forward.scale * (1 - (scores / forward.cap) ** 2 if forward.cap else 1)
        at_queries[token] = slopes @ keys[seen]
        at_keys[seen] += slopes.mT @ queries[token]
        at_values[seen] += weights.mT @ dy[token]
    return np.hstack(
        [each.reshape(len(dy), -1) for each in (at_queries, at_keys.swapaxes(0, 1), at_values.swapaxes(0, 1))]
    )


def _by_heads(rows: Floats, op: Attention) -> Floats:
    """As [token, key head, head of its group, element]."""
    return rows.reshape(len(rows), op.cache.heads, -1, op.cache.head_dim)


def _scores(queries: Floats, keys: Floats, op: Attention) -> Floats:
    scores = np.asarray(queries * op.scale @ keys.mT)
    return soft_cap(scores, op.cap) if op.cap else scores


def _softmax(scores: Floats, sinks: Floats | None) -> Floats:
    weights = np.exp(scores - (peaks := scores.max(axis=-1, keepdims=True)))
    return np.asarray(weights / (weights.sum(axis=-1, keepdims=True) + (0 if sinks is None else np.exp(sinks - peaks))))
