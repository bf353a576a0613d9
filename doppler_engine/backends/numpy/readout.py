"""The end of a step: from rows of logits to the tokens drawn or scored."""

import numpy as np

from doppler_engine.arrays import Floats
from doppler_engine.backends.capacity import Capacity
from doppler_engine.backends.numpy.sampling import SequenceSampler, log_softmax, most_likely
from doppler_engine.backends.numpy.workers import ThreadPool
from doppler_engine.backends.step import Draws, Step


class CpuReadout:
    def __init__(self, capacity: Capacity, workers: ThreadPool) -> None:
        self._capacity = capacity
        self._workers = workers
        self._samplers: dict[int, SequenceSampler] = {}
        self.last_drawn = np.zeros(capacity.sequences, np.int64)

    def close(self) -> None:
        self._samplers.clear()

    def draw(self, step: Step, rows: Floats) -> Draws:
        count, vocabulary = rows.shape
        self._samplers |= {
            sequence: SequenceSampler(sampler, vocabulary) for sequence, sampler in step.new_samplers.items()
        }
        for sequence, tokens in step.drafting.settled.items() if step.drafting else ():
            self._samplers[sequence].count(tokens)
        top = self._capacity.top_logprobs
        draws = Draws(
            token_ids=np.zeros(count, np.int64),
            logprobs=np.zeros(count, np.float32),
            top_token_ids=np.zeros((count, top), np.int64),
            top_logprobs=np.zeros((count, top), np.float32),
            finite=np.asarray(np.isfinite(rows).all(axis=1)),
        )

        def draw_row(row: int) -> None:
            logits, source = rows[row], step.outputs[row]
            if self._capacity.scoring:
                token = int(step.targets[row])
            else:
                sequence = int(step.sequences[source])
                sampler, position = self._samplers[sequence], int(step.positions[source]) + 1
                token = sampler.draw(logits, position, step.masks.get(row), step.drafted_line(row))
                if not self._capacity.draft_tokens:
                    sampler.count([token])
                self.last_drawn[sequence] = token
            logprobs = log_softmax(logits)
            draws.token_ids[row] = token
            draws.logprobs[row] = logprobs[token]
            draws.top_token_ids[row] = most_likely(logits, top)
            draws.top_logprobs[row] = logprobs[draws.top_token_ids[row]]

        self._workers.each(np.flatnonzero(draws.finite).tolist(), draw_row)
        return draws
