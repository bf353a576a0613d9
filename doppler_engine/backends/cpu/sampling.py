"""The end of a step: from rows of logits to the tokens that are sampled or scored."""

from collections.abc import Mapping, Sequence

import numpy as np

from doppler_engine.arrays import Floats, Ints, Words
from doppler_engine.backends.capacity import Capacity, Seating
from doppler_engine.backends.cpu.threads import ThreadPool
from doppler_engine.backends.interface import Merger
from doppler_engine.backends.sampler import MASS_UNITS, MAX_LOGIT_GAP, Merge, Sampler
from doppler_engine.backends.step import Draws, Step

MAX_NOISE = 16.7  # above -log(-log(1 - 2**-24)), with room for rounding
# As arrays, with the shift that completes each: NumPy would otherwise spend longer converting them than shifting.
_ROTATIONS = [
    [(np.array(left, np.uint32), np.array(32 - left, np.uint32)) for left in block]
    for block in ((13, 15, 26, 6), (17, 29, 16, 24))
]
_KEY_PARITY = 0x1BD11BDA


def threefry(key: tuple[int, int], first: Words, second: Words) -> Words:
    """The first word of Threefry-2x32 with 20 rounds (Salmon et al., 2011)."""
    schedule = (*key, key[0] ^ key[1] ^ _KEY_PARITY)
    x, y = first + np.uint32(key[0]), second + np.uint32(key[1])
    for block in range(1, 6):
        for left, right in _ROTATIONS[(block - 1) % 2]:
            x = x + y
            y = (y << left | y >> right) ^ x
        x += np.uint32(schedule[block % 3])
        y += np.uint32((schedule[(block + 1) % 3] + block) & 0xFFFFFFFF)
    return x


def gumbel(key: tuple[int, int], position: int, token_ids: Words) -> Floats:
    bits = threefry(key, np.full_like(token_ids, position), token_ids)
    # 23 bits and a half are exact in float32 and never reach 0 or 1.
    uniform = ((bits >> np.uint32(9)).astype(np.float32) + np.float32(0.5)) * np.float32(2.0**-23)
    return np.asarray(-np.log(-np.log(uniform)), np.float32)


class SequenceSampler:
    def __init__(self, sampler: Sampler, vocabulary: int) -> None:
        self._sampler = sampler
        self._bias = sampler.bias(vocabulary)
        self._counts = np.zeros(vocabulary, np.float32)
        self._seen = np.zeros(vocabulary, bool)
        self._seen[list(sampler.prompt)] = True

    def draw(self, logits: Floats, position: int, mask: Words | None, drafted: list[int]) -> int:
        if mask is not None:
            allowed = np.unpackbits(mask.view(np.uint8), count=len(logits), bitorder="little")
            logits = np.where(allowed, logits, np.float32(-np.inf))
        adjusted = self._adjusted(logits, drafted)
        return self._gumbel_max(adjusted, position) if self._sampler.is_random else int(adjusted.argmax())

    def count(self, tokens: list[int]) -> None:
        for token in tokens:
            self._counts[token] += 1
            self._seen[token] = True

    def _adjusted(self, logits: Floats, drafted: list[int]) -> Floats:
        logits = logits.copy() if self._bias is None else logits + self._bias
        if self._sampler.is_penalised:
            settings = self._sampler.settings
            seen = np.flatnonzero(self._seen)
            if drafted:
                seen = np.union1d(seen, drafted)
            values, counts = logits[seen], self._counts[seen]
            for token in drafted:
                counts += seen == token
            values = np.where(values > 0, values / settings.repetition_penalty, values * settings.repetition_penalty)
            logits[seen] = values - (counts * settings.frequency_penalty + np.sign(counts) * settings.presence_penalty)
        return logits

    def _gumbel_max(self, logits: Floats, position: int) -> int:
        sampler = self._sampler
        scores = np.maximum(logits - logits.max(), -MAX_LOGIT_GAP) * np.float32(sampler.inverse_temperature)
        # Noise is the costly part, and cannot lift a token that lies too far behind the best.
        hopeless = gumbel(sampler.key, position, np.array([logits.argmax()], np.uint32))[0] - MAX_NOISE
        lowest = np.float32(-np.inf)
        if top_k := sampler.top_k(len(logits)):
            lowest = np.partition(logits, -top_k)[-top_k]
        if top_p := sampler.top_p:
            weights, within = np.exp(scores), np.flatnonzero(logits >= lowest) if top_k else slice(None)
            masses = np.rint(weights[within] * (MASS_UNITS / weights.sum())).astype(np.int64)
            lowest = _threshold(logits[within], masses, top_p)
        kept = np.flatnonzero((logits >= lowest) & (scores >= max(sampler.score_floor, float(hopeless))))
        return int(kept[(scores[kept] + gumbel(sampler.key, position, kept.astype(np.uint32))).argmax()])


def _threshold(logits: Floats, masses: Ints, top_p: float) -> np.float32:
    """The lowest logit among the fewest best tokens whose mass reaches `top_p` of the whole."""
    # Mass rises with the logit, so the two can be sorted apart.
    running = np.cumsum(np.sort(masses)[::-1])
    needed = int(np.searchsorted(running, max(1, int(running[-1] * top_p)))) + 1
    return np.float32(np.partition(logits, -needed)[-needed])


def log_softmax(logits: Floats) -> Floats:
    gaps = logits - logits.max()
    return np.asarray(gaps - np.log(np.exp(gaps).sum()), np.float32)


def most_likely(logits: Floats, count: int) -> Ints:
    """In order, ties going to the lowest id."""
    if not count:
        return np.empty(0, np.int64)
    candidates = np.flatnonzero(logits >= (logits.max() if count == 1 else np.partition(logits, -count)[-count]))
    return candidates[np.argsort(-logits[candidates], kind="stable")[:count]]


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
            if step.scoring:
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
