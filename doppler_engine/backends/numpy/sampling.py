"""Drawing one sequence's tokens from its logits."""

import numpy as np

from doppler_engine.arrays import Floats, Ints, Words
from doppler_engine.backends.numpy.noise import MAX_NOISE, gumbel
from doppler_engine.backends.sampler import MASS_UNITS, MAX_LOGIT_GAP, Sampler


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
