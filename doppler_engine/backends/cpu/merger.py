"""Merging the logits of an ensemble's members, and drawing from the result."""

from collections.abc import Mapping, Sequence

import numpy as np

from doppler_engine.arrays import Floats
from doppler_engine.backends.capacity import Capacity, Seating
from doppler_engine.backends.cpu.sampling import CpuReadout
from doppler_engine.backends.cpu.threads import ThreadPool
from doppler_engine.backends.interface import Merger
from doppler_engine.backends.sampler import Merge
from doppler_engine.backends.step import Draws, Step


class CpuMerger(Merger):
    def __init__(self, seating: Seating, capacity: Capacity, workers: ThreadPool) -> None:
        self._vocabulary = seating.vocabulary
        self._readout = CpuReadout(capacity, workers)
        self._rows: dict[int, Floats] = {}
        self.kernel_digests, self.device_bytes = {}, 0

    def seat(self, logits: Floats, seats: Mapping[int, int]) -> None:
        self._rows |= {seat: logits[row].copy() for row, seat in seats.items()}

    def draw(self, step: Step, merges: Sequence[Merge]) -> Draws:
        with np.errstate(all="ignore"):
            rows = [self._merged(merge) * np.float32(merge.inverse_temperature) for merge in merges]
            return self._readout.draw(step, np.stack(rows))

    def _merged(self, merge: Merge) -> Floats:
        logits = np.stack([self._rows[term.seat][: self._vocabulary] for term in merge.terms])
        weights = np.array([[term.weight] for term in merge.terms], np.float32)
        if merge.strategy == "weighted":
            return np.asarray((weights * logits).sum(axis=0))
        normalisers = np.array(
            [[self._rows[term.seat][term.best_token] - np.float32(term.best_logprob)] for term in merge.terms]
        )
        logprobs = logits - normalisers
        merged = logprobs.max(axis=0)
        if merge.strategy == "mixture":
            merged += np.log((weights * np.exp(logprobs - merged)).sum(axis=0))
        return np.asarray(merged + normalisers[0])

    def close(self) -> None:
        self._readout.close()
        self._rows.clear()
