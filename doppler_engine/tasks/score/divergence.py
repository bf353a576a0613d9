"""How far a model's predictions are from a reference's, token by token."""

from collections.abc import Iterable, Iterator
from itertools import tee
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from doppler_engine.arrays import Floats
from doppler_engine.engine.loaded_model import LoadedModel
from doppler_engine.engine.sample import Window, WindowScore
from doppler_engine.errors import InputError
from doppler_engine.loading.resolve import Setup
from doppler_engine.loading.tokenizer import differing_tokens


class Divergence(NamedTuple):
    kl: float
    top1_agrees: bool


def refuse_other_vocabulary(own: Setup, reference: Setup) -> None:
    shared, widest = sorted((own.spec.vocabulary, reference.spec.vocabulary))
    for token, ours, theirs in differing_tokens(own.tokenizer, reference.tokenizer, widest):
        raise InputError(f"its tokenizer differs: token {token} is {theirs!r} there and {ours!r} here")
    for token, text in enumerate(own.tokenizer.texts(range(shared, widest)), start=shared):
        if text:
            raise InputError(
                f"its head has {reference.spec.vocabulary} rows and this model's has {own.spec.vocabulary}, "
                f"and token {token} ({text!r}) is not padding"
            )


def compared(
    model: LoadedModel, windows: Iterable[Window], reference: LoadedModel, same_windows: Iterable[Window]
) -> Iterator[tuple[WindowScore, list[Divergence]]]:
    """The two models take turns, so neither is ever more than one step's logits ahead."""
    divergences: list[Divergence] = []
    for own, theirs in zip(_logits(model, windows), _logits(reference, same_windows), strict=True):
        if isinstance(own, WindowScore):
            yield own, divergences
            divergences = []
        else:
            assert not isinstance(theirs, WindowScore)
            divergences.append(_divergence(own, theirs))


def _logits(model: LoadedModel, windows: Iterable[Window]) -> Iterator[Floats | WindowScore]:
    """For each window in turn, the logits behind each scored token, and then its score."""
    assert model.observer.logits
    windows, ahead = tee(windows)
    events = model.batcher.run(ahead)
    for window in windows:
        while not isinstance(event := next(events), WindowScore):
            yield model.observer.logits.take(window.sequence)
        yield event


def _divergence(own: Floats, reference: Floats) -> Divergence:
    shared = min(len(own), len(reference))
    log_q, log_p = _log_softmax(own[:shared]), _log_softmax(reference[:shared])
    # Not a dot product, whose bits would depend on BLAS's threads. Rounding alone can take the sum below 0.
    kl = max(0.0, float((np.exp(log_p) * (log_p - log_q)).sum()))
    return Divergence(kl, bool(log_q.argmax() == log_p.argmax()))


def _log_softmax(logits: Floats) -> NDArray[np.float64]:
    gaps = logits.astype(np.float64) - float(logits.max())
    return np.asarray(gaps - np.log(np.exp(gaps).sum()))
