"""A score run's figures by word and by byte, and its greedy match."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from doppler_engine.engine.results import Score
from doppler_engine.tasks.intervals import Estimate, Mean
from doppler_engine.tasks.metrics import perplexity_of


@dataclass(frozen=True)
class CountedScore(Score):
    """A Score of a data set's row, with the size of what it stands for."""

    words: int
    bytes: int


def counted(score: Score, counts: dict[str, int]) -> CountedScore:
    sizes = sizes_of(score) | counts
    return CountedScore(**vars(score), words=sizes["words"], bytes=sizes["bytes"])


def sizes_of(score: Score) -> dict[str, int]:
    if isinstance(score, CountedScore):
        return {"words": score.words, "bytes": score.bytes}
    return {"words": max(1, len(score.text.split())), "bytes": max(1, len(score.text.encode()))}


class TextFigures:
    """Over texts and continuations. Choices have their accuracy instead."""

    def __init__(self) -> None:
        self._greedy = Mean(is_share=True)
        self._logprobs = {"words": Mean(is_share=False), "bytes": Mean(is_share=False)}
        self._has_texts = False

    def seeing(self, scores: Iterable[Score]) -> Iterator[Score]:
        for score in scores:
            if score.is_answer is None:
                self._has_texts = True
                self._greedy.add(score.is_greedy)
                for unit, size in sizes_of(score).items():
                    self._logprobs[unit].add(score.logprob / size, weight=size)
            yield score

    def metrics(self) -> dict[str, Any]:
        if not self._has_texts:
            return {}
        by_word, by_byte = (mean.estimate() for mean in self._logprobs.values())
        ends = by_byte.interval and (-by_byte.interval[1] / math.log(2), -by_byte.interval[0] / math.log(2))
        bits = Estimate(-by_byte.mean / math.log(2), by_byte.stderr and by_byte.stderr / math.log(2), ends)
        return (
            self._greedy.estimate().metrics("greedy_match")
            | perplexity_of(by_word).metrics("word_perplexity")
            | perplexity_of(by_byte).metrics("byte_perplexity")
            | bits.metrics("bits_per_byte")
        )
